//! Runs the examples as real processes, against real PostgreSQL.

mod consumers;
mod embedding;
mod readme;
mod scripts;
mod support;

//! Producing, against a real PostgreSQL.

mod db;
mod drivers;
mod envelopes;
mod footprint;
mod migrations;
mod rules;
mod schedules;
mod statements;
mod suite;

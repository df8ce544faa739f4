//! Upgrading the schema from its released version, and installing it with other people's tools.

mod catalog;
mod data;
mod live;
mod mistakes;
mod rarer;
mod released;
#[path = "../support/mod.rs"]
mod support;
mod tools;

//! Sendoff's schema, store and operations on PostgreSQL.

mod connect;

pub use connect::{ConnectError, Connection, Target};

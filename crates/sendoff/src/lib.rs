//! A transactional outbox and push dispatcher on PostgreSQL.

pub mod config;

pub use sendoff_core::{
    Counts, Delivery, Destination, Envelope, Limit, OnDead, OnUnknown, Ordering, Outcome, Policy,
    Queue, Reconciler, Resolution, Retry, Start, State,
};
pub use sendoff_destinations as destinations;
pub use sendoff_postgres as postgres;
pub use sendoff_postgres::{Database, Schema, Target};
pub use sendoff_relay::{Endpoint, Relay};

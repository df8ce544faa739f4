//! Sendoff's relay: drives the sorter and the lanes on Tokio, against any store.
//!
//! An [`Engine`] holds one lease at a time. Under each, a lease `session` runs these tasks: the
//! `heartbeat`, `sorting`, a `group` for each lane or shared limit, the `committer`, the `resizer`, and
//! one for each queue that `workers` are waiting for.
//!
//! This crate is internal, and changes without notice. Use the crate `sendoff`.

mod attempt;
mod byte_budget;
mod clock;
mod committer;
mod context;
mod engine;
mod executor;
mod group;
mod health;
mod heartbeat;
#[cfg(feature = "memory")]
pub mod memory;
mod meter;
mod monitor;
pub mod pull;
mod reload;
mod resizer;
mod session;
mod sockets;
mod sorting;
mod target;
mod workers;

pub use engine::{DEFAULT_LEASE, DEFAULT_SHUTDOWN_GRACE, Engine};
pub use executor::{HandlerExecutor, Watchdog, Work};
pub use health::{Health, HealthReport, Stall};
pub use meter::{Meter, Totals};
pub use reload::Reloader;
pub use target::{Endpoint, Endpoints, QueueTarget};

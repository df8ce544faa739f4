//! Enqueues Sendoff messages in the caller's own transaction. This crate is internal: use `sendoff`.
//!
//! A [`Producer`] checks a [`NewMessage`] and writes it to anything that implements [`Enqueue`].
//! That includes each driver's [`Transaction`], which only has to run a [`Statement`].

mod calls;
mod debounce;
pub mod drivers;
mod enqueue;
mod error;
mod finite;
pub mod inbox;
mod message;
mod producer;
mod refusal;
mod rules;
mod schedules;
mod transaction;

pub use debounce::Debounce;
pub use enqueue::{Amended, Enqueue, Enqueued};
pub use error::{DriverError, EnqueueError};
pub use message::{Due, IfDuplicate, IntoMessage, NewMessage};
pub use producer::Producer;
pub use refusal::Refusal;
pub use rules::{Checked, Limits};
pub use transaction::{Param, Statement, Transaction};

#[cfg(all(doctest, feature = "diesel-async", feature = "sea-orm", feature = "tokio-postgres"))]
#[doc = include_str!("../../../docs/producing.md")]
mod producing {}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/debounce.md")]
mod debouncing {}

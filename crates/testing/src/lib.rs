//! An outbox in memory and the conformance suites. This crate is internal: use `sendoff::testing`.

pub mod conformance;
mod messages;
mod outbox;
mod postgres;

use sendoff_core::lock;
pub use sendoff_relay::memory::{MemoryStore, Status};

pub use self::{
    messages::Messages,
    outbox::{MemoryTransaction, Outbox},
    postgres::enqueued_in,
};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/testing-your-app.md")]
mod testing_your_app {}

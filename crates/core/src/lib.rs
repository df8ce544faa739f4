//! Sendoff's envelope, policies and state machines, with no I/O and no clock.

mod destination;
mod envelope;
mod policy;
mod validate;

pub use destination::{Delivery, Destination, Outcome, Reconciler, Resolution};
pub use envelope::{Envelope, JSON};
pub use policy::{Limit, OnDead, OnUnknown, Ordering, Policy, Queue, Retry, Start, topic_matches};
pub use validate::{InvalidQueue, MAX_DURATION, Subject, validate};

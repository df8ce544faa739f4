//! Sendoff's envelope, policies and state machines, with no I/O and no clock.
//!
//! The [`sorter`] turns the log into batches, and a [`lane`] turns batches into deliveries. They
//! meet the world through two traits: [`store::Store`] and [`Destination`].
//!
//! This crate is internal, and changes without notice. Use the crate `sendoff`.

mod activity;
mod bounds;
#[cfg(feature = "tls")]
pub mod certificate;
mod destination;
mod envelope;
mod follow_up;
pub mod lane;
mod limiter;
mod lock;
mod message;
mod observer;
mod policy;
mod ranges;
mod reply;
mod resize;
mod retention;
mod retry;
mod schedule;
pub mod shares;
pub mod sorter;
mod state;
pub mod store;
pub mod text;
mod time;
mod topics;
mod validate;

pub use activity::{Activity, Timing};
pub use bounds::Bounds;
#[doc(hidden)]
pub use destination::send_each;
pub use destination::{Coverage, Delivery, Destination, Outcome, Reconciler, Resolution};
pub use envelope::{Envelope, JSON, is_json};
pub use follow_up::DeliveredPayload;
pub use limiter::{Limiter, Quota};
pub use lock::lock;
pub use message::{DecodeError, Message};
pub use observer::{Event, Observer, Step};
pub use policy::{
    Limit, OnDead, OnUnknown, Ordering, Policy, Queue, Start, TenantLimits, TenantSettings, family,
};
pub use ranges::RangeSet;
pub use reply::{KeptReply, Reply};
pub use retention::{
    Archive, Archived, ArchivedAttempt, ArchivedDelivery, InvalidRetention, Retention, archive_fn,
};
pub use retry::{GiveUp, Retry};
pub use schedule::{Missed, Schedule};
pub use state::{Counts, State};
pub use time::Time;
pub use topics::{patterns_overlap, topic_matches};
pub use validate::{InvalidQueue, MAX_DURATION, Subject, validate, validate_stored};

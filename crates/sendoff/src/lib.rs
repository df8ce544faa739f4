//! A transactional outbox and job queue on PostgreSQL.
//!
//! A message exists if and only if its transaction commits. A relay then delivers it at least
//! once, in order per key. Install the schema first, with `sendoff migrate` or a [`Migration`].
//!
//! # Enqueue
//!
//! ```
//! # #[cfg(feature = "tokio-postgres")]
//! # async fn example(client: &mut tokio_postgres::Client) -> Result<(), Box<dyn std::error::Error>> {
//! # use sendoff::{NewMessage, Producer};
//! let mut tx = client.transaction().await?;
//! Producer::new().enqueue(&mut tx, NewMessage::text("orders.created", r#"{"id": 42}"#)).await?;
//! tx.commit().await?;
//! # Ok(()) }
//! ```
//!
//! # Relay
//!
//! The `sendoff` daemon delivers to HTTP endpoints. The same relay runs in your own process:
//!
//! ```
//! # #[cfg(feature = "relay")]
//! # async fn example(url: &str) -> Result<(), Box<dyn std::error::Error>> {
//! use sendoff::{Answer, Database, Handlers, Relay, Schema};
//!
//! let handlers = Handlers::new().on_topic("orders.*", async |message| {
//!     println!("{}", std::str::from_utf8(&message.payload)?);
//!     Ok(Answer::Done)
//! })?;
//! let database = Database::new(url.parse()?, Schema::default());
//! let relay = Relay::builder(&database).handle("receipts", handlers).build()?;
//! relay.run(sendoff::shutdown_signal()?).await?;
//! # Ok(()) }
//! ```
//!
//! # Features
//!
//! None is on by default, and a program that only enqueues compiles no relay, HTTP or TLS.
//!
//! | feature | adds |
//! |---|---|
//! | `sqlx`, `tokio-postgres`, `diesel-async`, `sea-orm` | [`Producer`] and [`inbox`] on that driver's transactions |
//! | `relay` | `Relay`, `Handlers`, `Database` and the operator's verbs |
//! | `http`, `stdout` | those destinations, with `relay` |
//! | `webhooks` | queues that send to your customers' own endpoints, with `http` |
//! | `google` | Google's ID tokens for HTTP workers, with `http` |
//! | `nats`, `rabbitmq`, `redis`, `kafka`, `sqs`, `cloud-tasks` | that broker as a destination, with `http` |
//! | `full` | every destination |
//! | `config` | a relay from sendoff.toml, with `http`, `stdout` and whichever brokers are on |
//! | `archive`, `object-storage` | archives in a folder, and also in S3, GCS or Azure |
//! | `metrics` | a relay's Prometheus metrics |
//! | `opentelemetry` | a span for each attempt, with your tracer |
//! | `openapi` | utoipa's schemas for what the operator's calls return |
//! | `testing` | an outbox in memory, assertions and conformance suites |
//! | `webhook` | verifying and reading an HTTP delivery at its receiver |
//! | `axum` | the same, as an extractor |

#[cfg(feature = "relay")]
pub mod access;
#[cfg(feature = "config")]
pub mod config;
#[cfg(any(feature = "http", feature = "stdout"))]
pub mod destinations;
#[cfg(feature = "relay")]
mod handlers;
#[cfg(feature = "relay")]
pub mod operate;
#[cfg(feature = "relay")]
mod prune;
#[cfg(feature = "relay")]
mod relay;
#[cfg(all(feature = "relay", unix))]
mod signal;
#[cfg(feature = "webhooks")]
pub mod webhooks;

#[cfg(feature = "relay")]
pub use async_trait::async_trait;
#[cfg(feature = "relay")]
pub use handlers::{
    Answer, Context, Handled, Handler, HandlerError, HandlerFn, Handlers, RegistryError,
};
pub use jiff;
#[cfg(feature = "relay")]
pub use prune::prune;
#[cfg(feature = "metrics")]
pub use relay::Metrics;
#[cfg(feature = "relay")]
#[doc(hidden)]
pub use relay::OpenFiles;
#[cfg(feature = "opentelemetry")]
#[doc(hidden)]
pub use relay::parse_traceparent;
#[cfg(feature = "relay")]
pub use relay::{Checks, Ended, Once, QueueBuilder, Relay, RelayBuilder, RelayError, Report};
pub use sendoff_client::{
    Amended, Debounce, DriverError, Due, Enqueue, EnqueueError, Enqueued, IfDuplicate, Limits,
    NewMessage, Producer, Refusal, Transaction, inbox,
};
pub use sendoff_core::{
    Archive, Archived, ArchivedAttempt, ArchivedDelivery, Counts, Coverage, DecodeError,
    DeliveredPayload, Delivery, Destination, Envelope, Event, GiveUp, InvalidQueue,
    InvalidRetention, KeptReply, Limit, Message, Observer, OnDead, OnUnknown, Ordering, Outcome,
    Policy, Queue, Reconciler, Reply, Resolution, Retention, Retry, Start, State, Step, Subject,
    archive_fn,
};
pub use sendoff_core::{Missed, Schedule};
#[cfg(feature = "relay")]
pub use sendoff_postgres::{
    Database, Target,
    operations::{Finding, Readiness},
};
#[cfg(feature = "relay")]
pub use sendoff_relay::{Endpoint, pull};
pub use sendoff_schema::{InvalidSchema, Migration, Schema};
#[cfg(all(feature = "relay", unix))]
pub use signal::shutdown_signal;

/// Archives of gzip-compressed JSON Lines, in a folder or in object storage, and their reader.
#[cfg(feature = "archive")]
pub mod archive {
    #[cfg(feature = "object-storage")]
    pub use sendoff_archive::{Bucket, BucketUrl};
    pub use sendoff_archive::{Error, Folder, Reader, Source};
}

/// What a [`Producer`] takes, and what it passes to a [`Transaction`] or an [`Enqueue`] of your own.
pub mod client {
    pub use sendoff_client::{Checked, IntoMessage, Param, Statement};
    pub use sendoff_core::Time;
}

/// Delivers from a [`Store`](store::Store) of your own. On PostgreSQL, use [`Relay`].
#[cfg(feature = "relay")]
pub mod engine {
    pub use sendoff_relay::{Engine, Health, HealthReport, Stall};
}

/// The errors and results of a [`Database`].
#[cfg(feature = "relay")]
pub mod postgres {
    pub use sendoff_postgres::{
        ConnectError, Error, HeldUp, PostgresStore, Pruned, RetentionStatus,
    };

    /// What the operator's methods of [`Database`](crate::Database) take and return.
    pub mod operations {
        pub use sendoff_postgres::operations::{
            Actor, Applying, Attempt, AuditEntry, Backoff, Cause, Change, Cursor, DeliveryState,
            DisabledReason, Effect, EndpointCount, EndpointFilter, EndpointHealth, EndpointState,
            EndpointStatus, Enqueuer, Erasure, FailedReload, FieldChange, Filter, Finding, Horizon,
            Listed, Location, Message, Moment, OutdatedRelay, Overrides, Page, Paged, Progress,
            QueueHistory, QueueLimit, QueueSettings, QueueStatus, Readiness, Restored, Restorer,
            Routing, Seen, Selector, Setting, Slowdowns, Status, StatusReport, TenantFilter,
            TenantOverrides, TenantSetting, TenantSettings, TenantState, TenantStatus, Verb,
        };
        pub use sendoff_postgres::operations::{ScheduleFilter, ScheduleState, ScheduleStatus};
    }
}

/// The [`Store`](store::Store) trait and its records, for a database of your own.
///
/// The records are exhaustive on purpose: a new field is something that every store must keep.
pub mod store {
    pub use sendoff_core::{
        Activity, RangeSet, TenantLimits, TenantSettings, Time, Timing, family, store::*,
        topic_matches,
    };
}

/// An outbox in memory and assertions for your application's tests, and conformance suites.
#[cfg(feature = "testing")]
pub mod testing {
    pub use sendoff_testing::{
        MemoryStore, MemoryTransaction, Messages, Outbox, Status, conformance, enqueued_in,
    };
}

/// Verifies and reads an HTTP delivery at its receiver. With the feature `axum`, a handler can take a
/// [`Webhook`](webhook::Webhook) as its last argument, if the router's state has a `Verifier`.
#[cfg(feature = "webhook")]
pub mod webhook {
    pub use sendoff_webhook::{InvalidSecret, Rejection, Secret, Verifier, Webhook, sign};
}

#[cfg(all(doctest, feature = "http"))]
#[doc = include_str!("../../../docs/embedding.md")]
mod embedding {}

#[cfg(all(doctest, feature = "config"))]
#[doc = include_str!("../../../docs/reloading.md")]
mod reloading {}

#[cfg(all(doctest, feature = "nats"))]
#[doc = include_str!("../../../docs/brokers.md")]
mod brokers {}

#[cfg(all(doctest, feature = "metrics", feature = "opentelemetry"))]
#[doc = include_str!("../../../docs/telemetry.md")]
mod telemetry {}

#[cfg(all(doctest, feature = "relay"))]
#[doc = include_str!("../../../docs/tenants.md")]
mod tenants {}

#[cfg(all(doctest, feature = "relay"))]
#[doc = include_str!("../../../docs/schedules.md")]
mod schedules {}

#[cfg(all(doctest, feature = "webhooks"))]
#[doc = include_str!("../../../docs/webhooks.md")]
mod webhooks_guide {}

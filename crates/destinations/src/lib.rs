//! The places that Sendoff delivers to. Each has a module and a Cargo feature of the same name.
//!
//! This crate is internal, and changes without notice. Use the crate `sendoff`.

#[cfg(feature = "broker")]
pub mod broker;
#[cfg(feature = "cloud-tasks")]
pub mod cloud_tasks;
#[cfg(feature = "http")]
mod format;
#[cfg(feature = "google")]
pub mod google;
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "kafka")]
pub mod kafka;
#[cfg(feature = "http")]
mod lru;
#[cfg(feature = "nats")]
pub mod nats;
#[cfg(feature = "http")]
pub mod oidc;
#[cfg(feature = "rabbitmq")]
pub mod rabbitmq;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(feature = "sqs")]
pub mod sqs;
#[cfg(feature = "stdout")]
pub mod stdout;
#[cfg(feature = "http")]
mod template;
#[cfg(feature = "http")]
mod text;
#[cfg(feature = "tls")]
pub mod tls;

#[cfg(feature = "http")]
pub use format::Format;
#[cfg(feature = "tls")]
use sendoff_core::lock;

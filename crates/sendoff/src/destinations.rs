//! The built-in destinations. Each has a module and a Cargo feature of the same name.

#[cfg(feature = "broker")]
pub use sendoff_destinations::broker;
#[cfg(feature = "cloud-tasks")]
pub use sendoff_destinations::cloud_tasks;
#[cfg(feature = "google")]
pub use sendoff_destinations::google;
#[cfg(feature = "kafka")]
pub use sendoff_destinations::kafka;
#[cfg(feature = "nats")]
pub use sendoff_destinations::nats;
#[cfg(feature = "rabbitmq")]
pub use sendoff_destinations::rabbitmq;
#[cfg(feature = "redis")]
pub use sendoff_destinations::redis;
#[cfg(feature = "sqs")]
pub use sendoff_destinations::sqs;
#[cfg(feature = "stdout")]
pub use sendoff_destinations::stdout;
#[cfg(feature = "http")]
pub use sendoff_destinations::{Format, oidc};

/// Delivery to an HTTP endpoint.
#[cfg(feature = "http")]
pub mod http {
    pub use sendoff_destinations::{
        http::{
            AllowedHost, Bearer, Error, FixedName, FixedValue, Format, Guard, HeaderName, Http,
            HttpReconciler, Method, Options, Proxy, Refusal, Resolver, Secret, Trust, Url,
            UrlTemplate,
        },
        tls::Identity,
    };
}

//! `[queues.NAME.nats]`, and the tables of the other brokers. `docs/brokers.md` lists their keys.

// Each broker uses only some of this module, so a build with few of them has dead code.
#![cfg_attr(not(feature = "full"), allow(dead_code))]

#[cfg(feature = "cloud-tasks")]
mod cloud_tasks;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sqs")]
mod sqs;

use std::{fmt, fmt::Display, num::NonZeroU32, str::FromStr, sync::Arc};

use sendoff_core::{Destination, OnUnknown, Policy};
use sendoff_destinations::{
    Format,
    broker::{Brokers, Certificates, Error, Hidden, Login, Template},
};
use sendoff_relay::Endpoint;

use super::{
    Result,
    document::{Node, Table},
    error::Places,
    http::FORMATS,
    setting::Setting,
    tls::read_certificates,
};

const TLS_KEYS: &[&str] = &["ca_file", "cert_file", "key_file"];

/// A kind of broker that is compiled in.
struct Kind {
    keys: &'static [&'static str],
    tls_keys: &'static [&'static str],
    /// The default concurrency of its queues, if it differs from the usual default.
    concurrency: Option<NonZeroU32>,
    read: fn(&Keys, &Policy) -> Result<Connect>,
}

/// Reads the secrets, and makes the destination.
type Connect =
    Arc<dyn Fn(&mut Brokers) -> Result<Result<Arc<dyn Destination>, Error>> + Send + Sync>;

/// A broker whose secrets have not been read.
#[derive(Clone)]
pub(super) struct BrokerConfig {
    kind: &'static Kind,
    connect: Connect,
    places: Places,
}

impl BrokerConfig {
    pub(super) fn read(node: Node, policy: &Policy) -> Result<Self> {
        let kind: Option<&Kind> = match node.key() {
            #[cfg(feature = "nats")]
            "nats" => Some(&nats::KIND),
            #[cfg(feature = "rabbitmq")]
            "rabbitmq" => Some(&rabbitmq::KIND),
            #[cfg(feature = "redis")]
            "redis" => Some(&redis::KIND),
            #[cfg(feature = "kafka")]
            "kafka" => Some(&kafka::KIND),
            #[cfg(feature = "sqs")]
            "sqs" => Some(&sqs::KIND),
            #[cfg(feature = "cloud-tasks")]
            "cloud_tasks" => Some(&cloud_tasks::KIND),
            _ => None,
        };
        let kind = kind.ok_or_else(|| {
            let feature = node.key().replace('_', "-");
            node.bad_key(format!(
                "this destination is not compiled in; build with the Cargo feature \"{feature}\", or \"full\""
            ))
        })?;
        let keys = Keys { node, table: node.table(&[kind.keys, kind.tls_keys].concat())? };
        let places = keys.table.places(node.place());
        Ok(Self { kind, connect: (kind.read)(&keys, policy)?, places })
    }

    /// The queue's default concurrency. Under `"hold"` it is not raised, because a crash makes every
    /// message in flight unknown, and an operator must resolve each.
    pub(super) fn concurrency(&self, policy: &Policy) -> NonZeroU32 {
        self.kind
            .concurrency
            .filter(|_| policy.on_unknown != OnUnknown::Hold)
            .unwrap_or(policy.concurrency)
    }

    pub(super) fn connect(&self, brokers: &mut Brokers) -> Result<Endpoint> {
        let destination = (self.connect)(brokers)?;
        let destination = destination.map_err(|error| self.places.of(error.key).error(error))?;
        Ok(Endpoint { destination, reconciler: None })
    }
}

impl fmt::Debug for BrokerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BrokerConfig").field(&self.places.otherwise).finish()
    }
}

/// A broker's table, and the keys that several kinds have.
struct Keys<'a> {
    node: Node<'a>,
    table: Table<'a>,
}

impl Keys<'_> {
    fn format(&self) -> Result<Format> {
        Ok(self.table.choice("format", FORMATS)?.unwrap_or_default())
    }

    fn template(&self, key: &str) -> Result<Template> {
        let parse = |node: Node| node.text()?.parse().map_err(|error| node.bad_value(error));
        Ok(self.table.read(key, parse)?.unwrap_or_default())
    }

    fn secret(&self, key: &str) -> Result<Option<Setting<Hidden>>> {
        self.table.read(key, Setting::read_secret)
    }

    fn certificates(&self) -> Result<Certificates> {
        read_certificates(&self.table)
    }

    fn login(&self) -> Result<impl Fn() -> Result<Login> + use<>> {
        let (user, password) = (self.table.read("user", Setting::read)?, self.secret("password")?);
        Ok(move || Ok(Login { user: resolve(&user)?, password: resolve(&password)? }))
    }
}

fn resolve<T: Clone + FromStr<Err: Display>>(setting: &Option<Setting<T>>) -> Result<Option<T>> {
    setting.as_ref().map(Setting::resolve).transpose()
}

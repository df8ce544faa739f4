//! `[queues.NAME.kafka]`.

use std::{num::NonZeroU32, sync::Arc};

use sendoff_core::Policy;
use sendoff_destinations::{
    broker::CONCURRENCY,
    kafka::{Compression, Mechanism, Options},
};

use super::{Connect, Keys, Kind, Node, Result, Setting, TLS_KEYS};

pub(super) const KIND: Kind = Kind {
    keys: &[
        "brokers",
        "topic",
        "format",
        "max_message_bytes",
        "compression",
        "user",
        "password",
        "mechanism",
        "tls",
    ],
    tls_keys: TLS_KEYS,
    concurrency: Some(CONCURRENCY),
    read,
};

const COMPRESSION: &[(&str, Compression)] = &[
    ("none", Compression::None),
    ("gzip", Compression::Gzip),
    ("snappy", Compression::Snappy),
    ("lz4", Compression::Lz4),
];
const MECHANISM: &[(&str, Mechanism)] = &[
    ("plain", Mechanism::Plain),
    ("scram-sha-256", Mechanism::ScramSha256),
    ("scram-sha-512", Mechanism::ScramSha512),
];

fn read(keys: &Keys, policy: &Policy) -> Result<Connect> {
    let lists = keys.node.need("brokers", "[\"kafka-1:9092\"]")?.list(Setting::<String>::read)?;
    let (login, table, default) = (keys.login()?, &keys.table, Options::default());
    let max_bytes = table.read("max_message_bytes", |node| node.number(1000, 1_000_000_000))?;
    let options = Options {
        topic: keys.template("topic")?,
        format: keys.format()?,
        ordering: policy.ordering,
        max_message_bytes: max_bytes.and_then(NonZeroU32::new).unwrap_or(default.max_message_bytes),
        compression: table.choice("compression", COMPRESSION)?.unwrap_or(default.compression),
        mechanism: table.choice("mechanism", MECHANISM)?.unwrap_or(default.mechanism),
        secure: table.read("tls", Node::boolean)?.unwrap_or(default.secure),
        tls: keys.certificates()?,
        ..default
    };
    Ok(Arc::new(move |brokers| {
        // Kafka's own tools separate them with commas.
        let list = lists.iter().map(Setting::resolve).collect::<Result<Vec<_>>>()?.join(",");
        let addresses: Vec<_> = list.split(',').map(|address| address.trim().into()).collect();
        Ok(brokers.kafka(&addresses, &Options { login: login()?, ..options.clone() }))
    }))
}

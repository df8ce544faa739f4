//! `[queues.NAME.redis]`.

use std::sync::Arc;

use sendoff_core::Policy;
use sendoff_destinations::{
    broker::CONCURRENCY,
    redis::{Durability, Options},
};

use super::{Connect, Keys, Kind, Node, Result, Setting, TLS_KEYS};

pub(super) const KIND: Kind = Kind {
    keys: &["url", "stream", "format", "durability", "max_length", "user", "password"],
    tls_keys: TLS_KEYS,
    concurrency: Some(CONCURRENCY),
    read,
};

const DURABILITY: &[(&str, Durability)] =
    &[("disk", Durability::Disk), ("replica", Durability::Replica), ("reply", Durability::Reply)];

fn read(keys: &Keys, _: &Policy) -> Result<Connect> {
    let url = Setting::read(keys.node.need("url", "\"redis://redis.internal:6379\"")?)?;
    let login = keys.login()?;
    let options = Options {
        stream: keys.template("stream")?,
        format: keys.format()?,
        durability: keys.table.choice("durability", DURABILITY)?.unwrap_or_default(),
        max_length: keys.table.read("max_length", Node::positive)?,
        tls: keys.certificates()?,
        ..Options::default()
    };
    Ok(Arc::new(move |brokers| {
        Ok(brokers.redis(&url.resolve()?, &Options { login: login()?, ..options.clone() }))
    }))
}

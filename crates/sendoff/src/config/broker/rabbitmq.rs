//! `[queues.NAME.rabbitmq]`.

use std::sync::Arc;

use sendoff_core::Policy;
use sendoff_destinations::{broker::CONCURRENCY, rabbitmq::Options};

use super::{Connect, Keys, Kind, Result, Setting, TLS_KEYS};

pub(super) const KIND: Kind = Kind {
    keys: &["url", "exchange", "routing_key", "format", "user", "password"],
    tls_keys: TLS_KEYS,
    concurrency: Some(CONCURRENCY),
    read,
};

fn read(keys: &Keys, _: &Policy) -> Result<Connect> {
    let url = Setting::read(keys.node.need("url", "\"amqp://rabbitmq.internal:5672/vhost\"")?)?;
    let login = keys.login()?;
    let options = Options {
        exchange: keys
            .node
            .need("exchange", "\"events\", or \"\" for the default exchange")?
            .string()?,
        routing_key: keys.template("routing_key")?,
        format: keys.format()?,
        tls: keys.certificates()?,
        ..Options::default()
    };
    Ok(Arc::new(move |brokers| {
        Ok(brokers.rabbitmq(&url.resolve()?, &Options { login: login()?, ..options.clone() }))
    }))
}

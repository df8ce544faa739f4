//! `[queues.NAME.cloud_tasks]`.

use std::sync::Arc;

use sendoff_core::Policy;
use sendoff_destinations::cloud_tasks::Options;

use super::{Connect, Keys, Kind, Node, Result, Setting, resolve};

pub(super) const KIND: Kind = Kind {
    keys: &[
        "queue",
        "url",
        "format",
        "service_account",
        "audience",
        "dispatch_deadline",
        "credentials",
        "endpoint",
        "token",
    ],
    tls_keys: &[],
    concurrency: None,
    read,
};

fn read(keys: &Keys, _: &Policy) -> Result<Connect> {
    let queue = keys.node.need("queue", "\"projects/P/locations/L/queues/Q\"")?.string()?;
    let url = Setting::read(keys.node.need("url", "\"https://worker.example/path\"")?)?;
    let endpoint = keys.table.read("endpoint", Setting::read)?;
    let (credentials, token) = (keys.secret("credentials")?, keys.secret("token")?);
    let options = Options {
        format: keys.format()?,
        service_account: keys.table.read("service_account", Node::string)?,
        audience: keys.table.read("audience", Node::string)?,
        dispatch_deadline: keys.table.read("dispatch_deadline", Node::duration)?,
        ..Options::default()
    };
    Ok(Arc::new(move |brokers| {
        let options = Options {
            endpoint: resolve(&endpoint)?,
            credentials: resolve(&credentials)?,
            token: resolve(&token)?,
            ..options.clone()
        };
        Ok(brokers.cloud_tasks(&queue, &url.resolve()?, &options))
    }))
}

//! `[queues.NAME.sqs]`.

use std::sync::Arc;

use sendoff_core::Policy;
use sendoff_destinations::sqs::{self, CONCURRENCY, Options};

use super::{Connect, Keys, Kind, Node, Result, Setting, resolve};

pub(super) const KIND: Kind = Kind {
    keys: &["url", "region", "format", "access_key_id", "secret_access_key", "session_token"],
    tls_keys: &["ca_file"],
    concurrency: Some(CONCURRENCY),
    read,
};

fn read(keys: &Keys, policy: &Policy) -> Result<Connect> {
    let example = "\"https://sqs.eu-west-1.amazonaws.com/123456789012/orders\"";
    let url = Setting::read(keys.node.need("url", example)?)?;
    let token = keys.secret("session_token")?;
    let pair = match (keys.secret("access_key_id")?, keys.secret("secret_access_key")?) {
        (Some(id), Some(key)) => Some((id, key)),
        (None, None) if token.is_none() => None,
        _ => {
            return Err(keys
                .node
                .bad_key("give both access_key_id and secret_access_key, or no key"));
        }
    };
    let options = Options {
        format: keys.format()?,
        ordering: policy.ordering,
        region: keys.table.read("region", Node::string)?,
        keys: None,
        ca_file: keys.certificates()?.ca_file,
    };
    Ok(Arc::new(move |brokers| {
        let mut options = options.clone();
        if let Some((id, key)) = &pair {
            let (access_key_id, secret_access_key) = (id.resolve()?, key.resolve()?);
            options.keys = Some(sqs::Keys {
                access_key_id,
                secret_access_key,
                session_token: resolve(&token)?,
            });
        }
        Ok(brokers.sqs(&url.resolve()?, &options))
    }))
}

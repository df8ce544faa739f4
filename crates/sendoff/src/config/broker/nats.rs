//! `[queues.NAME.nats]`.

use std::sync::Arc;

use sendoff_core::Policy;
use sendoff_destinations::{broker::CONCURRENCY, nats::Options};

use super::{Connect, Keys, Kind, Result, Setting, TLS_KEYS, resolve};

pub(super) const KIND: Kind = Kind {
    keys: &["url", "subject", "format", "user", "password", "token", "credentials"],
    tls_keys: TLS_KEYS,
    concurrency: Some(CONCURRENCY),
    read,
};

fn read(keys: &Keys, _: &Policy) -> Result<Connect> {
    let urls = keys.node.need("url", "\"nats://nats.internal:4222\"")?.list(Setting::read)?;
    let (login, token, credentials) =
        (keys.login()?, keys.secret("token")?, keys.secret("credentials")?);
    let (subject, format, tls) = (keys.template("subject")?, keys.format()?, keys.certificates()?);
    Ok(Arc::new(move |brokers| {
        let urls = urls.iter().map(Setting::resolve).collect::<Result<Vec<_>>>()?;
        let options = Options {
            subject: subject.clone(),
            format,
            login: login()?,
            token: resolve(&token)?,
            credentials: resolve(&credentials)?,
            tls: tls.clone(),
        };
        Ok(brokers.nats(&urls, &options))
    }))
}

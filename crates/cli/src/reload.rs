//! Giving a running relay and its listener the file as it is now, for `serve` and `dev`.

use std::collections::BTreeMap;

use miette::{Result, ensure};
use sendoff::{Relay, RelayBuilder, Schema, config::Config};

use crate::{
    globals::{Globals, relay_builder},
    listen::{Access, Site},
};

type Digests = BTreeMap<String, [u8; 32]>;

pub(crate) struct Reloader<'a> {
    globals: &'a Globals,
    relay: &'a Relay,
    site: Option<Site>,
    schema: Schema,
    /// Of the destinations that the relay runs with.
    digests: Digests,
}

/// A file whose secrets have all been read.
pub(crate) struct Prepared {
    builder: RelayBuilder,
    access: Option<Access>,
    digests: Digests,
}

impl<'a> Reloader<'a> {
    /// For a relay that was built from `config`.
    pub(crate) fn new(
        globals: &'a Globals,
        config: &Config,
        relay: &'a Relay,
        site: Option<Site>,
    ) -> Result<Self> {
        Ok(Self {
            globals,
            relay,
            site,
            schema: globals.schema()?,
            digests: config.secret_digests(),
        })
    }

    /// Does all that can fail without the database, and changes nothing.
    pub(crate) fn prepare(&self, config: &Config) -> Result<Prepared> {
        let (old, new) = (&self.schema, self.globals.schema()?);
        ensure!(*old == new, "the schema is {old}, and only a restart can make it {new}");
        let digests = config.secret_digests();
        let (builder, tasks) = relay_builder(config, self.relay.database())?;
        config.issuer()?;
        let access = self.site.as_ref().map(|site| site.read(config, tasks)).transpose()?;
        Ok(Prepared { builder, access, digests })
    }

    /// Goes over to `next`, unless the relay reports that it cannot.
    pub(crate) async fn reload(&mut self, next: Result<Prepared>) {
        let mut rest = None;
        let builder = next.map(|Prepared { builder, access, digests }| {
            rest = Some((access, digests));
            builder
        });
        let reloaded = self.relay.reload(builder).await.is_ok();
        if let Some((access, digests)) = rest.filter(|_| reloaded) {
            self.site.iter().zip(access).for_each(|(site, access)| site.replace(access));
            self.digests = digests;
        }
    }

    /// Tells operators for which queues `config` has other destinations or secrets than the relay.
    pub(crate) fn compare(&self, config: &Config) {
        let mut digests = config.secret_digests();
        digests.retain(|queue, new| self.digests.get(queue).is_some_and(|old| old != new));
        self.relay.report_stale(digests.into_keys().collect());
    }
}

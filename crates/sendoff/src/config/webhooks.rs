//! `[queues.NAME.webhooks]`.

use std::time::Duration;

use sendoff_destinations::http::Trust;
use sendoff_postgres::Database;

use super::{
    Result, client::ClientConfig, document::Node, error::Places, portal::PortalConfig,
    setting::Setting,
};
use crate::webhooks::{EncryptionKey, Exposed, InvalidOptions, Options, Webhooks};

const KEYS: &[&str] = &[
    "encryption_key",
    "endpoint_topic",
    "disable_after",
    "max_endpoints",
    "expose",
    "portal_url",
    "portal",
    "allow_hosts",
    "ca_file",
    "cert_file",
    "key_file",
    "proxy",
    "proxy_ca_file",
];

/// A webhooks queue whose keys have not been read.
#[derive(Clone, Debug)]
pub(super) struct WebhooksConfig {
    keys: Vec<Setting<EncryptionKey>>,
    endpoint_topic: Option<String>,
    disable_after: Option<Duration>,
    max_endpoints: Option<u32>,
    expose: Vec<Exposed>,
    portal_url: Option<String>,
    portal: PortalConfig,
    client: ClientConfig,
    places: Places,
}

impl WebhooksConfig {
    pub(super) fn read(node: Node) -> Result<Self> {
        let table = node.table(KEYS)?;
        let keys = node.need("encryption_key", "{ env = \"WEBHOOKS_KEY\" }")?;
        if keys.value().as_array().is_some_and(|list| list.is_empty()) {
            return Err(keys.bad_key("the list is empty; name at least one key"));
        }
        let exposed = |item: Node| item.text()?.parse().map_err(|error| item.bad_value(error));
        Ok(Self {
            keys: keys.list(Setting::read_secret)?,
            endpoint_topic: table.read("endpoint_topic", Node::string)?,
            disable_after: table.read("disable_after", Node::duration)?,
            max_endpoints: table.read("max_endpoints", |node| node.number(1, 100))?,
            expose: table.read("expose", |node| node.list(exposed))?.unwrap_or_default(),
            portal_url: table.read("portal_url", Node::string)?,
            portal: table.read("portal", PortalConfig::read)?.unwrap_or_default(),
            client: ClientConfig::read(&table, node.place())?,
            places: table.places(node.place()),
        })
    }

    /// Reads the keys and certificates.
    pub(super) fn options(&self) -> Result<Options> {
        let mut keys = self.keys.iter().map(Setting::resolve).collect::<Result<Vec<_>>>()?;
        let default = Options::new(keys.remove(0));
        let options = Options {
            other_keys: keys,
            endpoint_topic: self.endpoint_topic.clone(),
            disable_after: self.disable_after.unwrap_or(default.disable_after),
            max_endpoints: self.max_endpoints.map_or(default.max_endpoints, |most| most as u16),
            expose: self.expose.clone(),
            portal_url: self.portal_url.clone(),
            portal: self.portal.options()?,
            http: self.client.apply(default.http.clone(), &mut Trust::default())?,
            ..default
        };
        options.check().map(|()| options).map_err(|error| self.locate(error))
    }

    pub(super) fn connect(&self, database: &Database, queue: &str) -> Result<Webhooks> {
        Webhooks::new(database, queue, self.options()?).map_err(|error| self.locate(error))
    }

    fn locate(&self, error: InvalidOptions) -> super::ConfigError {
        match error {
            InvalidOptions::Setting { field, .. } => self.places.of(field).error(error),
            InvalidOptions::Http(error) => self.client.locate(error),
        }
    }
}

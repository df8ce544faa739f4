//! The table of a queue that says where its messages go.

use sendoff_core::Policy;
use sendoff_destinations::{http::Trust, stdout::Stdout};
use sendoff_relay::Endpoint;

use super::{
    HttpConfig, Result,
    document::{Node, Table},
};

/// Where a queue's messages go.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum DestinationConfig {
    /// `[queues.NAME.http]`
    Http(Box<HttpConfig>),
    /// `[queues.NAME.stdout]`
    Stdout,
}

impl DestinationConfig {
    pub(super) const KEYS: &[&str] = &["http", "stdout"];

    pub(super) fn read(queue: Node, table: &Table, policy: &Policy) -> Result<Self> {
        let name = queue.key().escape_debug();
        let found: Vec<_> = Self::KEYS.iter().filter_map(|key| table.get(key)).collect();
        match found[..] {
            [] => Err(queue.bad_key(format!(
                "the queue has no destination; add [queues.{name}.http] or [queues.{name}.stdout]"
            ))),
            [node] if node.key() == "http" => {
                Ok(Self::Http(HttpConfig::read(node, policy)?.into()))
            }
            [node] => node.table(&[]).map(|_| Self::Stdout),
            [first, second, ..] => Err(second.bad_key(format!(
                "queue \"{name}\" has two destinations, this and {}; \
                 keep one, and give the other a queue of its own with the same topics",
                first.key()
            ))),
        }
    }

    pub(super) fn connect(&self, trust: &mut Trust) -> Result<Endpoint> {
        match self {
            Self::Http(http) => http.connect(trust),
            Self::Stdout => Ok(Stdout::shared().into()),
        }
    }
}

//! The table of a queue that says where its messages go.

use std::{fmt, sync::Arc};

use sendoff_core::{Destination, Policy, Queue, Reconciler};
use sendoff_destinations::{http::Trust, stdout::Stdout};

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

/// A queue's destination, ready for a relay.
#[derive(Clone)]
pub struct Connected {
    /// The name of the queue.
    pub queue: String,
    /// Where its messages go.
    pub destination: Arc<dyn Destination>,
    /// Who settles its unknown outcomes, beside an operator.
    pub reconciler: Option<Arc<dyn Reconciler>>,
}

impl fmt::Debug for Connected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connected").field("queue", &self.queue).finish_non_exhaustive()
    }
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

    pub(super) fn connect(&self, queue: &Queue, trust: &mut Trust) -> Result<Connected> {
        match self {
            Self::Http(http) => http.connect(queue, trust),
            Self::Stdout => Ok(Connected {
                queue: queue.name.clone(),
                destination: Arc::new(Stdout::shared()),
                reconciler: None,
            }),
        }
    }
}

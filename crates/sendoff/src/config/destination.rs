//! The table of a queue that says where its messages go.

use std::num::NonZeroU32;

use sendoff_core::{DeliveredPayload, Policy};
use sendoff_destinations::{broker::Brokers, http::Trust, stdout::Stdout};
use sendoff_relay::Endpoint;

use super::{
    Result,
    broker::BrokerConfig,
    document::{Node, Table},
    http::HttpConfig,
};

/// Workers take only what they can run, so the queue need not hold them back.
const PULL_CONCURRENCY: NonZeroU32 = NonZeroU32::new(10_000).unwrap();

/// Where a queue's messages go.
#[derive(Clone, Debug)]
pub(super) enum DestinationConfig {
    Http(Box<HttpConfig>),
    Stdout,
    /// Workers pull them.
    Pull,
    Broker(BrokerConfig),
}

impl DestinationConfig {
    pub(super) const KEYS: &[&str] =
        &["http", "stdout", "pull", "nats", "rabbitmq", "redis", "kafka", "sqs", "cloud_tasks"];

    pub(super) fn read(queue: Node, table: &Table, policy: &Policy) -> Result<Self> {
        let name = queue.key().escape_debug();
        let found: Vec<_> = Self::KEYS.iter().filter_map(|key| table.get(key)).collect();
        match found[..] {
            [] => Err(queue.bad_key(format!(
                "the queue has no destination; add [queues.{name}.http] or [queues.{name}.stdout], \
                 or the table of a broker, or `pull = {{}}` for workers"
            ))),
            [node] if node.key() == "http" => {
                Ok(Self::Http(HttpConfig::read(node, policy)?.into()))
            }
            [node] if node.key() == "pull" => node.table(&[]).map(|_| Self::Pull),
            [node] if policy.delivered_payload != DeliveredPayload::Original => Err(node.bad_key(
                "this destination gives no reply for delivered_payload to pass on; remove delivered_payload",
            )),
            [node] if node.key() == "stdout" => node.table(&[]).map(|_| Self::Stdout),
            [node] => BrokerConfig::read(node, policy).map(Self::Broker),
            [first, second, ..] => Err(second.bad_key(format!(
                "queue \"{name}\" has two destinations, this and {}; \
                 keep one, and give the other a queue of its own with the same topics",
                first.key()
            ))),
        }
    }

    /// The queue's concurrency, unless it sets one.
    pub(super) fn concurrency(&self, policy: &Policy) -> NonZeroU32 {
        match self {
            Self::Broker(broker) => broker.concurrency(policy),
            Self::Pull => PULL_CONCURRENCY,
            _ => policy.concurrency,
        }
    }

    /// Builds its endpoint, unless workers pull the messages.
    pub(super) fn connect(
        &self,
        trust: &mut Trust,
        brokers: &mut Brokers,
    ) -> Result<Option<Endpoint>> {
        Ok(match self {
            Self::Http(http) => Some(http.connect(trust)?),
            Self::Stdout => Some(Stdout::shared().into()),
            Self::Pull => None,
            Self::Broker(broker) => Some(broker.connect(brokers)?),
        })
    }
}

//! `[queues.NAME]` and `[limits.NAME]`.

use std::num::NonZeroU32;

use jiff::Timestamp;
use sendoff_core::{
    DeliveredPayload, GiveUp, Limit, MAX_DURATION, OnDead, OnUnknown, Ordering, Policy, Queue,
    Retry, Start, TenantLimits, text::parse_time,
};

use super::{
    DestinationConfig, QueueConfig, Result,
    document::{Node, Table},
    error::suggest,
};

pub(super) const KEYS: &[&str] = &[
    "topics",
    "start",
    "ordering",
    "rate",
    "burst",
    "concurrency",
    "limit",
    "weight",
    "tenants",
    "lanes",
    "timeout",
    "expire_after",
    "on_unknown",
    "on_dead",
    "retry",
    "dead_letter_topic",
    "delivered_topic",
    "delivered_payload",
];
pub(super) const RETRY_KEYS: &[&str] = &[
    "max_attempts",
    "max_duration",
    "give_up",
    "min_backoff",
    "max_backoff",
    "max_doublings",
    "jitter",
    "max_snoozes",
];
const LIMIT_KEYS: &[&str] = &["rate", "burst", "concurrency"];

const ORDERING: &[(&str, Ordering)] =
    &[("key", Ordering::Key), ("topic", Ordering::Topic), ("none", Ordering::None)];
const ON_UNKNOWN: &[(&str, OnUnknown)] = &[("retry", OnUnknown::Retry), ("hold", OnUnknown::Hold)];
const ON_DEAD: &[(&str, OnDead)] = &[("block", OnDead::Block), ("continue", OnDead::Continue)];
const GIVE_UP: &[(&str, GiveUp)] = &[("either", GiveUp::Either), ("both", GiveUp::Both)];
const DELIVERED_PAYLOAD: &[(&str, DeliveredPayload)] = &[
    ("original", DeliveredPayload::Original),
    ("reply", DeliveredPayload::Reply),
    ("both", DeliveredPayload::Both),
];

pub(super) fn read(node: Node, limits: &[Limit]) -> Result<QueueConfig> {
    let table = node.table(&[KEYS, DestinationConfig::KEYS].concat())?;
    let mut queue = Queue {
        name: node.key().into(),
        topics: table.read("topics", |node| node.list(Node::string))?.unwrap_or_default(),
        start: table.read("start", read_start)?.unwrap_or_default(),
        policy: read_policy(&table, limits)?,
    };
    let destination = DestinationConfig::read(node, &table, &queue.policy)?;
    if table.get("concurrency").is_none() {
        queue.policy.concurrency = destination.concurrency(&queue.policy);
    }
    queue.policy.pull = matches!(destination, DestinationConfig::Pull);
    Ok(QueueConfig { queue, destination, written: DestinationConfig::written(&table) })
}

pub(super) fn read_limit(node: Node) -> Result<Limit> {
    let table = node.table(LIMIT_KEYS)?;
    Ok(Limit {
        name: node.key().into(),
        rate: table.read("rate", Node::rate)?,
        burst: table.read("burst", Node::positive)?.unwrap_or(NonZeroU32::MIN),
        concurrency: table.read("concurrency", Node::positive)?,
    })
}

fn read_policy(table: &Table, limits: &[Limit]) -> Result<Policy> {
    let default = table.get("webhooks").map_or_else(Policy::default, |_| Policy::for_webhooks());
    let mut policy = default.clone();
    policy.ordering = table.choice("ordering", ORDERING)?.unwrap_or(default.ordering);
    policy.rate = table.read("rate", Node::rate)?;
    policy.burst = table.read("burst", Node::positive)?.unwrap_or(default.burst);
    policy.concurrency = table.read("concurrency", Node::positive)?.unwrap_or(default.concurrency);
    policy.limit = table.read("limit", |node| read_limit_name(node, limits))?;
    policy.weight = table.read("weight", Node::positive)?.unwrap_or(default.weight);
    policy.tenants = table
        .read("tenants", |node| read_tenants(node, default.tenants))?
        .unwrap_or(default.tenants);
    policy.lanes = table.read("lanes", Node::positive)?.unwrap_or(default.lanes);
    policy.timeout = table.read("timeout", Node::duration)?.unwrap_or(default.timeout);
    policy.expire_after = table.read("expire_after", Node::duration)?;
    policy.on_unknown = table.choice("on_unknown", ON_UNKNOWN)?.unwrap_or(default.on_unknown);
    policy.on_dead = table.choice("on_dead", ON_DEAD)?.unwrap_or(default.on_dead);
    policy.retry =
        table.read("retry", |node| read_retry(node, default.retry))?.unwrap_or(default.retry);
    policy.dead_letter_topic = table.read("dead_letter_topic", Node::string)?;
    policy.delivered_topic = table.read("delivered_topic", Node::string)?;
    policy.delivered_payload =
        table.choice("delivered_payload", DELIVERED_PAYLOAD)?.unwrap_or_default();
    Ok(policy)
}

fn read_tenants(node: Node, mut limits: TenantLimits) -> Result<TenantLimits> {
    if let Some(weight) = node.child("weight") {
        return Err(weight.bad_key(
            "tenants have equal weights, unless `sendoff queues set NAME --tenant T --weight N` gives one its own",
        ));
    }
    let table = node.table(LIMIT_KEYS)?;
    limits.rate = table.read("rate", Node::rate)?;
    limits.burst = table.read("burst", Node::positive)?;
    limits.concurrency = table.read("concurrency", Node::positive)?.or(limits.concurrency);
    Ok(limits)
}

fn read_retry(node: Node, default: Retry) -> Result<Retry> {
    let table = node.table(RETRY_KEYS)?;
    let says = |node: Node, word| node.value().as_str() == Some(word);
    let attempts =
        |node| if says(node, "unlimited") { Ok(Retry::UNLIMITED) } else { node.positive() };
    let duration = |node| if says(node, "forever") { Ok(MAX_DURATION) } else { node.duration() };
    Ok(Retry {
        max_attempts: table.read("max_attempts", attempts)?.unwrap_or(default.max_attempts),
        max_duration: table.read("max_duration", duration)?.unwrap_or(default.max_duration),
        give_up: table.choice("give_up", GIVE_UP)?.unwrap_or(default.give_up),
        max_doublings: table.read("max_doublings", |n| n.count(0))?,
        jitter: table.read("jitter", Node::boolean)?.unwrap_or(default.jitter),
        min_backoff: table.read("min_backoff", Node::duration)?.unwrap_or(default.min_backoff),
        max_backoff: table.read("max_backoff", Node::duration)?.unwrap_or(default.max_backoff),
        max_snoozes: table.read("max_snoozes", |n| n.count(0))?.unwrap_or(default.max_snoozes),
    })
}

/// `validate` refuses an unknown limit too, but cannot offer the name that was meant.
fn read_limit_name(node: Node, limits: &[Limit]) -> Result<String> {
    let name = node.text()?;
    if limits.iter().any(|limit| limit.name == name) {
        return Ok(name.into());
    }
    let names: Vec<_> = limits.iter().map(|limit| limit.name.as_str()).collect();
    let remedy = if names.is_empty() { "add it".into() } else { suggest(name, &names) };
    Err(node.bad_value(format!("there is no [limits.{}]; {remedy}", name.escape_debug())))
}

fn read_start(node: Node) -> Result<Start> {
    let text = match node.value().as_datetime() {
        Some(time) => time.to_string(),
        None => node.text_like("\"now\", \"earliest\" or a time")?.into(),
    };
    if text.contains(|c: char| c.is_ascii_digit()) {
        let time = parse_time(&text).map_err(|error| node.bad_value(error))?;
        if time > Timestamp::now() {
            return Err(node.bad_value(
                "is in the future, and can only reach back into history; \
                 use \"now\", and pause the queue if it should wait",
            ));
        }
        Ok(Start::At(time))
    } else {
        node.choice(&[("now", Start::Now), ("earliest", Start::Earliest)])
    }
}

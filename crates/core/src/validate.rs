//! Refuses queues and limits that cannot work.

mod loops;

use std::{fmt, time::Duration};

use rustc_hash::FxHashSet;

use crate::{Limit, Policy, Queue, family};

/// The longest duration that can be set: 100 years.
pub const MAX_DURATION: Duration = Duration::from_hours(36_525 * 24);

const MAX_LANES: u32 = 256;
const MAX_WEIGHT: u32 = 10_000;
const MAX_NAME: usize = 100;
const MAX_TOPIC: usize = 255;

/// A queue or a limit that cannot work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{subject} {name:?}: {field} {problem}")]
pub struct InvalidQueue {
    /// Whether `name` is a queue's or a limit's.
    pub subject: Subject,
    /// The queue or limit at fault.
    pub name: String,
    /// The field at fault, as sendoff.toml spells it: `lanes`, `retry.min_backoff`, or `name`.
    pub field: &'static str,
    /// The cause and the remedy, worded to follow the field.
    pub problem: String,
}

/// What an [`InvalidQueue`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// A [`Queue`].
    Queue,
    /// A [`Limit`].
    Limit,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Queue => "queue",
            Self::Limit => "limit",
        })
    }
}

/// A field and what is wrong with it.
type Fault = (&'static str, String);

impl Subject {
    fn error(self, name: &str, (field, problem): Fault) -> InvalidQueue {
        InvalidQueue { subject: self, name: name.into(), field, problem }
    }
}

/// Returns the fault from the enclosing function unless the condition holds.
macro_rules! require {
    ($condition:expr, $field:expr, $($problem:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(($field, format!($($problem)+)));
        }
    };
}

/// Checks each queue and limit, and that no message can pass from queue to queue for ever.
pub fn validate(queues: &[Queue], limits: &[Limit]) -> Result<(), InvalidQueue> {
    check_all(queues, limits, false)
}

/// As [`validate`], but also allows the queues that are made at run time, each in a [`family`].
pub fn validate_stored(queues: &[Queue], limits: &[Limit]) -> Result<(), InvalidQueue> {
    check_all(queues, limits, true)
}

fn check_all(queues: &[Queue], limits: &[Limit], families: bool) -> Result<(), InvalidQueue> {
    let mut limit_names = FxHashSet::default();
    for limit in limits {
        check_name(&limit.name, false, &mut limit_names)
            .and_then(|()| check_limit(limit))
            .map_err(|fault| Subject::Limit.error(&limit.name, fault))?;
    }
    let mut queue_names = FxHashSet::default();
    for queue in queues {
        check_name(&queue.name, families && family(&queue.name).is_some(), &mut queue_names)
            .and_then(|()| check_topics(queue))
            .and_then(|()| check_capacity(&queue.policy, &limit_names))
            .and_then(|()| check_tenants(&queue.policy))
            .and_then(|()| check_times(&queue.policy))
            .map_err(|fault| Subject::Queue.error(&queue.name, fault))?;
    }
    loops::check(queues)
}

fn check_name<'a>(
    name: &'a str,
    in_family: bool,
    taken: &mut FxHashSet<&'a str>,
) -> Result<(), Fault> {
    let (most, more) = if in_family { (MAX_TOPIC, "/, :, ") } else { (MAX_NAME, "") };
    let allowed = |byte: u8| {
        byte.is_ascii_alphanumeric() || b"_.-".contains(&byte) || in_family && b"/:".contains(&byte)
    };
    require!(
        (1..=most).contains(&name.len()) && name.bytes().all(allowed),
        "name",
        "must be 1 to {most} of the characters A-Z, a-z, 0-9, {more}_, . and -"
    );
    require!(taken.insert(name), "name", "is used twice; rename one of them");
    Ok(())
}

fn check_limit(limit: &Limit) -> Result<(), Fault> {
    require!(
        limit.rate.is_some() || limit.concurrency.is_some(),
        "rate",
        "or concurrency must be set, or it limits nothing"
    );
    check_rate("rate", limit.rate)
}

fn check_rate(field: &'static str, rate: Option<f64>) -> Result<(), Fault> {
    let slowest = 1.0 / MAX_DURATION.as_secs_f64();
    require!(
        rate.is_none_or(|rate| rate.is_finite() && rate >= slowest),
        field,
        "must be a finite number above zero, and at least one in 100 years"
    );
    Ok(())
}

/// A queue's follow-up topics, under which it enqueues a message again, each with its field's name.
fn follow_up_topics(policy: &Policy) -> impl Iterator<Item = (&'static str, &str)> {
    [("delivered_topic", &policy.delivered_topic), ("dead_letter_topic", &policy.dead_letter_topic)]
        .into_iter()
        .filter_map(|(field, topic)| Some((field, topic.as_deref()?)))
}

fn check_topics(queue: &Queue) -> Result<(), Fault> {
    require!(!queue.topics.is_empty(), "topics", "must name a topic, like [\"orders.*\"]");
    let patterns = queue.topics.iter().map(|topic| ("topics", topic.as_str()));
    for (field, topic) in patterns.chain(follow_up_topics(&queue.policy)) {
        let bytes = topic.len();
        require!(
            (1..=MAX_TOPIC).contains(&bytes),
            field,
            "has a topic of {bytes} bytes; a topic has 1 to {MAX_TOPIC}"
        );
        require!(!topic.contains('\0'), field, "has a NUL character, which no topic can hold");
    }
    for (field, topic) in follow_up_topics(&queue.policy) {
        require!(!topic.contains('*'), field, "is one topic and not a pattern; remove the *");
    }
    require!(
        queue.policy.delivered_payload.is_original() || queue.policy.delivered_topic.is_some(),
        "delivered_payload",
        "needs a delivered_topic beside it; add one, or remove delivered_payload"
    );
    Ok(())
}

fn check_capacity(policy: &Policy, limits: &FxHashSet<&str>) -> Result<(), Fault> {
    let (lanes, concurrency) = (policy.lanes.get(), policy.concurrency.get());
    require!(lanes <= MAX_LANES, "lanes", "is {lanes}, and can be at most {MAX_LANES}");
    require!(
        lanes <= concurrency,
        "lanes",
        "is {lanes}, more than concurrency ({concurrency}); lower lanes or raise concurrency"
    );
    if let Some(limit) = &policy.limit {
        require!(limits.contains(limit.as_str()), "limit", "{limit:?} is not defined under limits");
        require!(
            lanes == 1,
            "lanes",
            "must be 1 beside limit, since one relay leases all the queues that share a limit; \
             remove lanes, or use rate and concurrency in place of limit"
        );
    }
    let weight = policy.weight.get();
    require!(weight <= MAX_WEIGHT, "weight", "is {weight}, and can be at most {MAX_WEIGHT}");
    require!(
        weight == 1 || policy.limit.is_some(),
        "weight",
        "is the queue's share of a limit, and it names none; add limit, or remove weight"
    );
    check_rate("rate", policy.rate)
}

fn check_tenants(Policy { tenants, lanes, .. }: &Policy) -> Result<(), Fault> {
    require!(
        tenants.burst.is_none() || tenants.rate.is_some(),
        "tenants.burst",
        "needs a rate beside it; add one, or remove burst"
    );
    if let Some(concurrency) = tenants.concurrency {
        require!(
            concurrency >= *lanes,
            "tenants.concurrency",
            "is {concurrency}, less than lanes ({lanes}), which each need a slot; raise it or lower lanes"
        );
    }
    check_rate("tenants.rate", tenants.rate)
}

fn check_times(Policy { timeout, retry, expire_after, .. }: &Policy) -> Result<(), Fault> {
    require!(
        *expire_after != Some(Duration::ZERO),
        "expire_after",
        "must be more than zero, or nothing is sent; for no expiry, leave it out"
    );
    require!(!timeout.is_zero(), "timeout", "must be more than zero");
    for (field, duration) in [
        ("timeout", *timeout),
        ("expire_after", expire_after.unwrap_or_default()),
        ("retry.max_duration", retry.max_duration),
        ("retry.min_backoff", retry.min_backoff),
        ("retry.max_backoff", retry.max_backoff),
    ] {
        require!(duration <= MAX_DURATION, field, "can be at most 100 years");
    }
    let (min, max) = (retry.min_backoff, retry.max_backoff);
    require!(
        min <= max,
        "retry.min_backoff",
        "is {min:?}, more than max_backoff ({max:?}); lower the one or raise the other"
    );
    Ok(())
}

#[cfg(test)]
mod tests;

//! How a file differs from the database.

use std::{collections::BTreeMap, fmt, time::Duration};

use jiff::SignedDuration;
use sendoff_core::{Limit, Queue, Retention, Schedule, family, text::format_rate};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::configure::Configured;

const DAY: SignedDuration = SignedDuration::from_hours(24);

/// One difference between a file and the database.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "change", rename_all = "snake_case")]
#[expect(missing_docs, reason = "the fields name the queue or limit, and what changes in it")]
pub enum Change {
    /// The file has a new queue.
    CreateQueue { queue: String },
    /// A queue takes another topic.
    AddTopic { queue: String, topic: String },
    /// A queue stops taking a topic. It keeps the messages that it has been given.
    RemoveTopic { queue: String, topic: String },
    /// These fields of a queue's policy differ.
    UpdatePolicy { queue: String, fields: Vec<FieldChange> },
    /// The file lacks a queue, which has so many undelivered messages, sorted or not.
    DeleteQueue { queue: String, undelivered: i64 },
    /// The file has a new limit.
    CreateLimit { limit: String },
    /// These fields of a limit differ.
    UpdateLimit { limit: String, fields: Vec<FieldChange> },
    /// The file lacks a limit.
    DeleteLimit { limit: String },
    /// These fields of the retention policy differ.
    UpdateRetention { fields: Vec<FieldChange> },
    /// The file has a new schedule.
    CreateSchedule { schedule: String },
    /// These fields of a schedule differ.
    UpdateSchedule { schedule: String, fields: Vec<FieldChange> },
    /// The file lacks a schedule that a configuration has declared.
    DeleteSchedule { schedule: String },
}

/// A setting that differs. A value that is not set reads `none`, or `forever` for a period of retention.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FieldChange {
    /// As the file spells it.
    pub field: String,
    /// The database's value.
    pub old: String,
    /// The file's value.
    pub new: String,
}

impl Change {
    /// Whether it is to a queue or limit that both the file and the database have.
    pub(crate) fn is_update(&self) -> bool {
        use Change::{AddTopic, RemoveTopic, UpdateLimit, UpdatePolicy};
        matches!(
            self,
            AddTopic { .. } | RemoveTopic { .. } | UpdatePolicy { .. } | UpdateLimit { .. }
        )
    }

    pub(crate) fn queue(&self) -> Option<&str> {
        match self {
            Self::CreateQueue { queue }
            | Self::AddTopic { queue, .. }
            | Self::RemoveTopic { queue, .. }
            | Self::UpdatePolicy { queue, .. }
            | Self::DeleteQueue { queue, .. } => Some(queue),
            Self::CreateLimit { .. }
            | Self::UpdateLimit { .. }
            | Self::DeleteLimit { .. }
            | Self::CreateSchedule { .. }
            | Self::UpdateSchedule { .. }
            | Self::DeleteSchedule { .. }
            | Self::UpdateRetention { .. } => None,
        }
    }

    pub(crate) fn schedule(&self) -> Option<&str> {
        match self {
            Self::CreateSchedule { schedule }
            | Self::UpdateSchedule { schedule, .. }
            | Self::DeleteSchedule { schedule } => Some(schedule),
            _ => None,
        }
    }

    /// Changes are logged and audited, so this shows no payload or metadata.
    pub(crate) fn in_schedule(was_declared: bool, old: &Schedule, new: &Schedule) -> Option<Self> {
        let shown = |it: &Schedule, declared: bool| {
            let word = |differs: bool| if differs { "(changed)" } else { "(hidden)" };
            let mut fields = json!(it);
            fields["payload"] = word(it.payload != old.payload).into();
            fields["metadata"] = word(it.metadata != old.metadata).into();
            fields["declared"] = declared.into();
            fields
        };
        let fields = in_fields(&shown(old, was_declared), &shown(new, true))?;
        Some(Self::UpdateSchedule { schedule: new.name.clone(), fields })
    }

    pub(super) fn in_retention(old: &Retention, new: &Retention) -> Option<Self> {
        let mut fields = in_fields(old, new)?;
        let periods = fields.iter_mut().filter(|change| change.field != "archive");
        for value in periods.flat_map(|change| [&mut change.old, &mut change.new]) {
            *value = value.replace("none", "forever");
        }
        Some(Self::UpdateRetention { fields })
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |fields: &[FieldChange]| {
            let each = |FieldChange { field, old, new }: &_| format!("{field} {old} -> {new}");
            fields.iter().map(each).collect::<Vec<_>>().join(", ")
        };
        match self {
            Self::CreateQueue { queue } => write!(f, "+ queue {queue}"),
            Self::AddTopic { queue, topic } => write!(f, "+ topic {topic} in queue {queue}"),
            Self::RemoveTopic { queue, topic } => write!(f, "- topic {topic} in queue {queue}"),
            Self::UpdatePolicy { queue, fields } => write!(f, "~ queue {queue}: {}", list(fields)),
            Self::DeleteQueue { queue, undelivered: 0 } => write!(f, "- queue {queue}"),
            Self::DeleteQueue { queue, undelivered } => {
                let plural = if *undelivered == 1 { "" } else { "s" };
                write!(f, "- queue {queue}, with {undelivered} message{plural} undelivered")
            }
            Self::CreateLimit { limit } => write!(f, "+ limit {limit}"),
            Self::UpdateLimit { limit, fields } => write!(f, "~ limit {limit}: {}", list(fields)),
            Self::DeleteLimit { limit } => write!(f, "- limit {limit}"),
            Self::UpdateRetention { fields } => write!(f, "~ retention: {}", list(fields)),
            Self::CreateSchedule { schedule } => write!(f, "+ schedule {schedule}"),
            Self::UpdateSchedule { schedule, fields } => {
                write!(f, "~ schedule {schedule}: {}", list(fields))
            }
            Self::DeleteSchedule { schedule } => write!(f, "- schedule {schedule}"),
        }
    }
}

impl Configured {
    /// What would make these the only limits, and the only queues outside families. It counts
    /// no undelivered messages.
    pub(crate) fn changes(&self, queues: &[Queue], limits: &[Limit]) -> Vec<Change> {
        let (mut old_queues, mut old_limits) = (self.queues.clone(), self.limits.clone());
        let mut changes = Vec::new();
        for new in queues {
            match old_queues.remove(&new.name) {
                Some(old) => changes.extend(in_queue(&old, new)),
                None => changes.push(Change::CreateQueue { queue: new.name.clone() }),
            }
        }
        let gone = old_queues.into_keys().filter(|queue| family(queue).is_none());
        changes.extend(gone.map(|queue| Change::DeleteQueue { queue, undelivered: 0 }));
        for new in limits {
            let limit = new.name.clone();
            match old_limits.remove(&limit) {
                Some(old) => changes.extend(
                    in_fields(&old, new).map(|fields| Change::UpdateLimit { limit, fields }),
                ),
                None => changes.push(Change::CreateLimit { limit }),
            }
        }
        changes.extend(old_limits.into_keys().map(|limit| Change::DeleteLimit { limit }));
        changes
    }
}

fn in_queue(old: &Queue, new: &Queue) -> Vec<Change> {
    let queue = || new.name.clone();
    let only_in = |one: &Queue, other: &Queue| -> Vec<_> {
        one.topics.iter().filter(|topic| !other.topics.contains(topic)).cloned().collect()
    };
    let added =
        only_in(new, old).into_iter().map(|topic| Change::AddTopic { queue: queue(), topic });
    let removed =
        only_in(old, new).into_iter().map(|topic| Change::RemoveTopic { queue: queue(), topic });
    let updated = in_fields(&old.policy, &new.policy)
        .map(|fields| Change::UpdatePolicy { queue: queue(), fields });
    added.chain(removed).chain(updated).collect()
}

/// The fields that differ, if any do.
fn in_fields<T: Serialize>(old: &T, new: &T) -> Option<Vec<FieldChange>> {
    let (mut old, mut new) = (flatten("", &json!(old)), flatten("", &json!(new)));
    // Some settings are left out while they have their defaults.
    new.keys().for_each(|field| _ = old.entry(field.clone()).or_default());
    old.keys().for_each(|field| _ = new.entry(field.clone()).or_default());
    let differing = old.into_iter().filter(|(field, value)| new[field] != *value);
    let change = |(field, old): (String, Value)| FieldChange {
        old: show(&field, &old),
        new: show(&field, &new[&field]),
        field,
    };
    Some(differing.map(change).collect::<Vec<_>>()).filter(|fields| !fields.is_empty())
}

/// Each setting under its dotted name.
fn flatten(prefix: &str, table: &Value) -> BTreeMap<String, Value> {
    let settings = |(key, value): (&String, &Value)| {
        if value.is_object() && Duration::deserialize(value).is_err() {
            return flatten(&format!("{prefix}{key}."), value);
        }
        [(format!("{prefix}{key}"), value.clone())].into()
    };
    table.as_object().into_iter().flatten().flat_map(settings).collect()
}

fn show(field: &str, value: &Value) -> String {
    let duration = Duration::deserialize(value).ok().and_then(|d| SignedDuration::try_from(d).ok());
    match (value, duration) {
        (_, Some(days)) if days.is_positive() && days.as_nanos() % DAY.as_nanos() == 0 => {
            format!("{}d", days.as_hours() / 24)
        }
        (_, Some(duration)) => format!("{duration:#}"),
        (Value::Null, _) => "none".into(),
        (Value::String(text), _) => text.clone(),
        _ if ["rate", "tenants.rate"].contains(&field) => {
            format_rate(value.as_f64().unwrap_or_default())
        }
        _ => value.to_string(),
    }
}

//! `[schedules.NAME]`. The database checks the values, and its errors show the lines kept here.

use sendoff_core::{Missed, Schedule};

use super::{Result, document::Node};

const KEYS: &[&str] = &[
    "cron",
    "timezone",
    "missed",
    "topic",
    "payload",
    "metadata",
    "tenant",
    "ordering_key",
    "expire_after",
];

const MISSED: &[(&str, Missed)] =
    &[("latest", Missed::Latest), ("all", Missed::All), ("none", Missed::None)];

pub(super) fn read(node: Node) -> Result<Schedule> {
    let table = node.table(KEYS)?;
    let cron = node.need("cron", "\"30 2 * * *\"")?.text()?;
    let topic = node.need("topic", "\"reports.nightly\"")?.text()?;
    let text = |key| table.read(key, Node::text);
    let payload = table.read("payload", |it| it.text_like("JSON in quotes, like '{\"a\": 1}'"))?;

    let mut it = Schedule::new(node.key(), cron, topic);
    it = text("timezone")?.into_iter().fold(it, Schedule::timezone);
    it = table.choice("missed", MISSED)?.into_iter().fold(it, Schedule::missed);
    it = payload.into_iter().fold(it, Schedule::payload);
    it = text("tenant")?.into_iter().fold(it, Schedule::tenant);
    it = text("ordering_key")?.into_iter().fold(it, Schedule::ordering_key);
    it = table.read("expire_after", Node::duration)?.into_iter().fold(it, Schedule::expire_after);
    it.metadata.extend(table.read_each("metadata", |it| Ok((it.key().into(), it.string()?)))?);

    let places = table.places(node.place()).keys.into_iter().chain([("name".into(), node.place())]);
    it.lines = places.map(|(key, place)| (key, place.line())).collect();
    Ok(it)
}

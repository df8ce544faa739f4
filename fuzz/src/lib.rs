//! Fuzz targets for Sendoff's hand-written parsers.
//!
//! An input is a target's name, a space, and bytes for that target, with `|` between any fields.
//! `seeds.txt` has examples of each.

#![allow(unexpected_cfgs, reason = "a source from another crate names that crate's features")]

mod access;
mod files;
mod http;
mod tasks;
mod templates;
mod values;

// These parsers are private to their crates, so their sources are compiled here too.
#[path = "../../crates/cli/src/commands/enqueue/line.rs"]
mod line;
#[allow(dead_code)]
#[path = "../../crates/cloud-tasks/src/names.rs"]
mod names;
#[allow(dead_code)]
#[path = "../../crates/cloud-tasks/src/refusal.rs"]
mod refusal;
#[path = "../../crates/destinations/src/http/status_line.rs"]
mod status_line;
#[allow(dead_code)]
#[path = "../../crates/cloud-tasks/src/wire/mod.rs"]
mod task_wire;
#[path = "../../crates/destinations/src/template/mod.rs"]
mod template;
#[allow(dead_code)]
#[path = "../../crates/postgres/src/store/wire.rs"]
mod wire;

use jiff::Timestamp;
use sendoff::Envelope;

/// Takes any bytes, and panics if one of its properties does not hold for them.
pub type Target = fn(&[u8]);

/// Every target, by name.
pub const TARGETS: &[(&str, Target)] = &[
    ("activity", values::activity),
    ("archive", files::archive),
    ("bucket", files::bucket),
    ("claim", values::claim),
    ("config", files::config),
    ("connection", values::connection),
    ("cursor", values::cursor),
    ("duration", values::duration),
    ("envelope", files::envelope),
    ("follow_up", templates::follow_up),
    ("host", access::host),
    ("line", files::line),
    ("metadata", http::metadata),
    ("origin", access::origin),
    ("overlap", values::overlap),
    ("password_file", access::password_file),
    ("pattern", values::pattern),
    ("payload", templates::payload),
    ("rate", values::rate),
    ("refusal", values::refusal),
    ("reply", http::reply),
    ("request", http::request),
    ("secret", http::secret),
    ("session", access::session),
    ("size", values::size),
    ("status", http::status),
    ("task", tasks::task),
    ("template", templates::template),
    ("time", values::time),
    ("traceparent", values::traceparent),
    ("url", http::url),
    ("webhook", http::webhook),
    ("wire", values::wire),
];

/// Stands for a secret, which no output may contain.
const CANARY: &str = "hunter2canary";

/// Gives an input to the target that it names, if it names one.
pub fn check(input: &[u8]) {
    for (name, target) in TARGETS {
        if let Some([b' ', rest @ ..]) = input.strip_prefix(name.as_bytes()) {
            target(rest);
        }
    }
}

/// The first fields, and all the rest as the last. Those that are missing are empty.
fn raw_fields<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut fields = input.splitn(N, |&byte| byte == b'|');
    [(); N].map(|()| fields.next().unwrap_or_default())
}

fn fields<const N: usize>(input: &[u8]) -> [String; N] {
    raw_fields(input).map(|field| String::from_utf8_lossy(field).into())
}

/// A message that enqueue could have taken, from `id|topic|key|metadata|content type|payload`.
fn message(input: &[u8]) -> Envelope {
    let [id, topic, key, metadata, content_type, _] = fields(input);
    let entry = |pair: &str| pair.split_once('=').map(|(key, value)| (key.into(), value.into()));
    let printable = content_type.chars().filter(|c| (' '..='~').contains(c)).collect::<String>();
    let time =
        Timestamp::from_microsecond(input.len() as i64 * 1_234_567_890_123 % (1 << 57)).unwrap();
    let mut envelope = Envelope::new(
        if id.is_empty() { "id".into() } else { id },
        if topic.is_empty() { "topic".into() } else { topic },
        raw_fields::<6>(input)[5].to_vec(),
        time,
    );
    envelope.payload_version = 1 + (input.len() % 3) as u16;
    envelope.metadata = metadata.split(',').filter_map(entry).take(64).collect();
    envelope.ordering_key = Some(key).filter(|key| !key.is_empty());
    envelope.attempts = (input.len() % 5) as u32;
    envelope.content_type =
        if printable.is_empty() { sendoff_core::JSON.into() } else { printable.into() };
    envelope
}

/// Asserts that text for an operator holds no terminal controls and no secret.
#[track_caller]
fn assert_safe(text: &str) {
    assert!(!text.contains(char::is_control) && !text.contains(CANARY), "{text:?}");
}

/// Whether the input itself contains the canary, in which case an error may rightly quote it.
fn has_canary(input: &[u8]) -> bool {
    percent_encoding::percent_decode(input).decode_utf8_lossy().contains(&CANARY[..8])
}

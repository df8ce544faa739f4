//! Builds the statements that call the schema's functions. Each names only the arguments that it
//! uses.

use std::{iter, mem, time::Duration};

use sendoff_core::JSON;
use sendoff_schema::Schema;

use crate::{Checked, Debounce, Due, IfDuplicate, NewMessage, Param, Statement};

/// A statement ends at this many messages, or once it has this many bytes.
const MAX_MESSAGES: usize = 2000;
const MAX_BYTES: usize = 8 << 20;

// Values are sent as text. These are the SQL expressions that convert one, with `?` for the text.
const TEXT: &str = "?";
const NUMBER: &str = "?::bigint";
const OBJECT: &str = "?::jsonb";
const TIME: &str = "sendoff.moment(?::bigint)";
const INTERVAL: &str = "?::bigint * interval '1 microsecond'";
const DUE: &str = "case when ? like '+%' then statement_timestamp() + ?::bigint * interval '1 microsecond' \
    else sendoff.moment(?::bigint) end";

/// An optional argument: its name in `enqueue` and in `enqueue_many`, its conversion, and its value.
type Field = (&'static str, &'static str, &'static str, fn(&mut NewMessage) -> Option<String>);

const FIELDS: [Field; 11] = [
    ("ordering_key", "ordering_keys", TEXT, |m| m.ordering_key.take()),
    ("idempotency_key", "idempotency_keys", TEXT, |m| m.idempotency_key.take()),
    ("available_at", "available_ats", DUE, |m| m.available_at.map(due_text)),
    ("metadata", "metadata", OBJECT, |m| {
        let json = || serde_json::to_string(&m.metadata).expect("strings always serialize");
        (!m.metadata.is_empty()).then(json)
    }),
    ("id", "ids", TEXT, |m| m.id.take()),
    ("content_type", "content_types", TEXT, |m| m.content_type.take().map(Into::into)),
    ("payload_version", "payload_versions", NUMBER, |m| {
        m.payload_version.filter(|&version| version != 1).map(|version| version.to_string())
    }),
    ("created_at", "created_ats", TIME, |m| m.created_at.map(|time| time.0.to_string())),
    ("idempotency_scope", "idempotency_scopes", TEXT, |m| m.idempotency_scope.take()),
    ("tenant", "tenants", TEXT, |m| m.tenant.take()),
    ("expires_at", "expires_ats", DUE, |m| m.expires_at.map(due_text)),
];

/// Writes microseconds since 1970 or, after a plus sign, microseconds from now.
fn due_text(due: Due) -> String {
    match due {
        Due::At(time) => time.0.to_string(),
        Due::In(delay) => format!("+{}", delay.as_micros()),
    }
}

/// The statement returns the message's id.
pub(crate) fn enqueue(schema: &Schema, message: Checked) -> Statement {
    let (choice, (mut call, suffix)) = (choice(&message), one_message(message));
    call.if_duplicate(choice);
    call.select(schema, "", &format!("enqueue{suffix}"))
}

/// The statement returns the id of the burst's message.
pub(crate) fn debounce(schema: &Schema, message: Checked, debounce: Debounce) -> Statement {
    let (mut call, suffix) = one_message(message);
    let micros = |time: Duration| time.as_micros().to_string();
    call.text("key", TEXT, Some(debounce.key));
    call.text("wait", INTERVAL, Some(micros(debounce.wait)));
    call.text("max_wait", INTERVAL, debounce.max_wait.map(micros));
    call.select(schema, "", &format!("debounce{suffix}"))
}

/// The arguments that describe a message, and how the name of a function for its payload ends.
fn one_message(Checked(mut m): Checked) -> (Call, &'static str) {
    let (suffix, payload) = match m.content_type {
        None => ("", Param::Text(Some(json_text(&mut m)))),
        Some(_) => ("_bytes", Param::Bytes(Some(mem::take(&mut m.payload)))),
    };
    let mut call = Call::default();
    call.text("topic", TEXT, Some(mem::take(&mut m.topic)));
    call.argument("payload", TEXT, payload);
    for (name, _, sql, text) in FIELDS {
        call.text(name, sql, text(&mut m));
    }
    (call, suffix)
}

/// Splits a batch into statements, each with the index of its first message. Their rows parse as
/// [`Enqueued`](crate::Enqueued).
pub(crate) fn enqueue_many(
    schema: &Schema,
    messages: Vec<Checked>,
) -> impl Iterator<Item = (usize, Statement)> + Send {
    let (total, mut rest) = (messages.len(), messages.into_iter().peekable());
    iter::from_fn(move || {
        let first = total - rest.len();
        let (mut part, mut bytes, mut chosen) = (Vec::new(), 0, None);
        while part.len() < MAX_MESSAGES && bytes < MAX_BYTES {
            // A call has one `if_duplicate` for all its keys.
            let agrees =
                |m: &Checked| choice(m).is_none_or(|own| *chosen.get_or_insert(own) == own);
            let Some(message) = rest.next_if(agrees) else { break };
            bytes += message.bytes();
            part.push(message.0);
        }
        (!part.is_empty()).then(|| (first, enqueue_part(schema, part, chosen)))
    })
}

fn enqueue_part(schema: &Schema, mut part: Vec<NewMessage>, choice: Choice) -> Statement {
    let one_topic = part.iter().all(|m| m.topic == part[0].topic);
    let with_topic = if one_topic { &mut part[..1] } else { &mut part[..] };
    let topics = with_topic.iter_mut().map(|m| mem::take(&mut m.topic)).collect();
    let payloads = if part.iter().all(|m| m.content_type.is_none()) {
        Param::TextArray(part.iter_mut().map(json_text).collect())
    } else {
        // Byte payloads do not default to JSON, so the JSON ones must now say so.
        part.iter_mut().for_each(|m| _ = m.content_type.get_or_insert(JSON.into()));
        Param::BytesArray(part.iter_mut().map(|m| mem::take(&mut m.payload)).collect())
    };
    let mut call = Call::default();
    call.argument("topics", TEXT, Param::TextArray(topics));
    call.argument("payloads", TEXT, payloads);
    for (_, name, sql, text) in FIELDS {
        call.texts(name, sql, part.iter_mut().map(|m| text(m).unwrap_or_default()).collect());
    }
    call.if_duplicate(choice);
    call.select(schema, "concat(duplicate, ' ', id) from ", "enqueue_many")
}

/// Reschedules or, with no time, cancels. Its row is [`Amended`](crate::Amended).
pub(crate) fn amend(schema: &Schema, id: &str, due: Option<Due>) -> Statement {
    let mut call = Call::default();
    call.text("id", TEXT, Some(id.into()));
    call.text("at", DUE, due.map(due_text));
    call.select(schema, "", if due.is_some() { "reschedule" } else { "cancel" })
}

/// A message's `if_duplicate`, if it has a key for that to apply to.
type Choice = Option<Option<IfDuplicate>>;

fn choice(message: &NewMessage) -> Choice {
    message.idempotency_key.as_ref().map(|_| message.if_duplicate)
}

fn json_text(message: &mut NewMessage) -> String {
    let text = String::from_utf8(mem::take(&mut message.payload));
    text.map_err(|error| error.utf8_error()).expect("it was checked to be JSON")
}

/// The arguments of a call.
#[derive(Default)]
struct Call {
    arguments: Vec<String>,
    params: Vec<Param>,
}

impl Call {
    fn argument(&mut self, name: &str, sql: &str, param: Param) {
        let value = format!("${}::{}", self.params.len() + 1, param.sql_type());
        self.arguments.push(format!("{name} => {}", sql.replace('?', &value)));
        self.params.push(param);
    }

    fn text(&mut self, name: &str, sql: &str, text: Option<String>) {
        if text.is_some() {
            self.argument(name, sql, Param::Text(text));
        }
    }

    /// Adds an array. An empty string is sent for null, since no field of a checked message is empty.
    fn texts(&mut self, name: &str, sql: &str, texts: Vec<String>) {
        const ARRAY: &str = "array_replace(?, '', null)";
        if texts.iter().any(|text| !text.is_empty()) {
            let each = format!("array(select {} from unnest({ARRAY}) v)", sql.replace('?', "v"));
            self.argument(name, if sql == TEXT { ARRAY } else { &each }, Param::TextArray(texts));
        }
    }

    fn if_duplicate(&mut self, choice: Choice) {
        let word = choice.flatten().map(|choice| match choice {
            IfDuplicate::Ignore => "ignore".into(),
            IfDuplicate::Error => "error".into(),
        });
        self.text("if_duplicate", TEXT, word);
    }

    fn select(self, schema: &Schema, column: &str, function: &str) -> Statement {
        let sql = format!("select {column}sendoff.{function}({})", self.arguments.join(", "));
        Statement { sql: schema.sql(&sql).into_owned(), params: self.params }
    }
}

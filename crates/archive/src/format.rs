//! An archive's files: their names and their lines.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
    sync::Mutex,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use jiff::{SignedDuration, Timestamp};
use ring::digest::{SHA256, digest};
use sendoff_core::{Archived, ArchivedDelivery, Envelope, State};
use serde::Deserialize;

/// One batch of messages, ready to be stored.
pub(crate) struct File {
    /// `DAY/TIME-DIGEST.jsonl.gz`. The digest keeps a file from replacing one with other content.
    pub(crate) name: String,
    pub(crate) bytes: Vec<u8>,
}

impl File {
    pub(crate) async fn new(messages: &[Archived]) -> Result<Self, String> {
        let messages = messages.to_vec();
        let file = tokio::task::spawn_blocking(move || Self::compress(&messages)).await;
        file.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
    }

    fn compress(messages: &[Archived]) -> io::Result<Self> {
        let mut lines = BufWriter::new(GzEncoder::new(Vec::new(), Compression::new(3)));
        for message in messages {
            serde_json::to_writer(&mut lines, message)?;
            lines.write_all(b"\n")?;
        }
        let bytes = lines.into_inner()?.finish()?;
        let sum = digest(&SHA256, &bytes);
        let sum: String = sum.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        let time = next_time().strftime("%Y-%m-%d/%Y%m%dT%H%M%S%.6fZ");
        Ok(Self { name: format!("{time}-{sum}.jsonl.gz"), bytes })
    }
}

/// The present time, but always later than the last result, so that names sort in writing order.
fn next_time() -> Timestamp {
    static LAST: Mutex<Timestamp> = Mutex::new(Timestamp::UNIX_EPOCH);
    let mut last = LAST.lock().expect("nothing panics with the lock");
    *last = Timestamp::now().max(*last + SignedDuration::from_micros(1));
    *last
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Line {
    id: String,
    topic: String,
    payload: String,
    payload_version: u16,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    ordering_key: Option<String>,
    idempotency_key: Option<String>,
    tenant: Option<String>,
    attempts: u32,
    available_at: Timestamp,
    expires_at: Option<Timestamp>,
    created_at: Timestamp,
    content_type: String,
    position: i64,
    history: Vec<ArchivedDelivery>,
}

/// Reads a message, or says what is wrong with the line.
pub(crate) fn parse(text: &[u8]) -> Result<Archived, String> {
    let line: Line = serde_json::from_slice(text).map_err(|error| {
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        format!("it is not an archived message: {cause}")
    })?;
    for delivery in &line.history {
        delivery.state.parse::<State>().map_err(|error| format!("in its history, {error}"))?;
    }
    let payload = BASE64_STANDARD.decode(line.payload).map_err(|_| "payload is not base64")?;
    let mut envelope = Envelope::new(line.id, line.topic, payload, line.created_at);
    envelope.payload_version = line.payload_version;
    envelope.metadata = line.metadata;
    envelope.ordering_key = line.ordering_key;
    envelope.idempotency_key = line.idempotency_key;
    envelope.tenant = line.tenant;
    envelope.attempts = line.attempts;
    envelope.available_at = line.available_at;
    envelope.expires_at = line.expires_at;
    envelope.content_type = line.content_type.into();
    Ok(Archived { envelope, position: line.position, history: line.history })
}

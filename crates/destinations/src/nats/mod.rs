//! Publishes to NATS JetStream. A message is delivered once a stream has acknowledged it.

mod replies;
mod server;

use std::{borrow::Cow, future::pending, sync::Arc};

use async_nats::{
    HeaderMap, HeaderName, Message, PublishError, StatusCode,
    client::PublishErrorKind,
    header::NATS_MESSAGE_ID,
    jetstream::{self, ErrorCode},
};
use sendoff_core::{Delivery, Destination, Outcome};
use serde::{Deserialize, de::IgnoredAny};

use self::server::{Cluster, Connection};
use crate::{
    Format,
    broker::{
        Brokers, Certificates, Error, Hidden, Login, Outgoing, Publisher, Template, Url, explain,
        headers::{self, Charset},
    },
    text,
};

/// A server closes the connection if a protocol line exceeds 4,096 bytes.
const MAX_SUBJECT: usize = 3000;

/// How to publish to JetStream.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where each message is published. A stream must take it.
    pub subject: Template,
    /// What the body of a message holds.
    pub format: Format,
    /// A user and a password.
    pub login: Login,
    /// A token, instead of a user and password.
    pub token: Option<Hidden>,
    /// The text of a `.creds` file or an NKey's seed, instead of a login or token.
    pub credentials: Option<Hidden>,
    /// The certificates to use with `tls://` URLs.
    pub tls: Certificates,
}

impl Brokers {
    /// A destination on the cluster that has these servers, each `nats://` or `tls://`.
    pub fn nats(&mut self, urls: &[Url], options: &Options) -> Result<Arc<dyn Destination>, Error> {
        options.subject.check("subject", problem)?;
        let cluster = Cluster::new(urls, options, self)?;
        Ok(self.add(cluster, options.clone()))
    }
}

impl Publisher for Options {
    type Server = Cluster;

    const MAX_BATCH: usize = 128;

    async fn publish(
        &self,
        connection: &Connection,
        batch: &mut [Outgoing<'_>],
    ) -> Result<(), String> {
        let deliveries: Vec<_> = batch.iter().map(|outgoing| outgoing.delivery).collect();
        batch.iter_mut().for_each(Outgoing::mark_sent);
        let replies = &connection.replies;
        let call = replies.open(batch);
        let mut messages = Vec::with_capacity(deliveries.len());
        for (index, delivery) in deliveries.into_iter().enumerate() {
            let subject = self.subject.name(&delivery.envelope);
            match subject
                .and_then(|subject| problem(&subject).map_or(Ok(subject), |why| Err(why.into())))
            {
                Err(why) => _ = replies.answer(call.number, index, Outcome::Rejected(why)),
                Ok(subject) => messages.push((index, subject.into_owned(), delivery.clone())),
            }
        }
        // Build the messages on the client's thread. Each takes about twenty allocations, which
        // cost much more if another thread frees them.
        let send = send(connection.clone(), self.format, call.number, messages);
        match connection.runtime.spawn(send).await {
            Ok(sent) => sent.map_err(explain)?,
            // The connection was closed. The caller is watching for that, and reports the reason.
            Err(error) if error.is_cancelled() => pending().await,
            Err(_) => return Err("the client failed".into()),
        }
        call.complete().await;
        Ok(())
    }
}

async fn send(
    Connection { client, replies, .. }: Connection,
    format: Format,
    call: u64,
    messages: Vec<(usize, String, Delivery)>,
) -> Result<(), PublishError> {
    for (index, subject, delivery) in messages {
        let (content_type, body) = format.encode(&delivery);
        let (reply, headers) =
            (replies.address(call, index), header_map(&delivery, format, content_type));
        match client.publish_with_reply_and_headers(subject, reply, headers, body).await {
            Err(error) if error.kind() == PublishErrorKind::MaxPayloadExceeded => {
                let why = format!("it is too large for the server: {}", explain(error));
                replies.answer(call, index, Outcome::Rejected(why));
            }
            published => published?,
        }
    }
    Ok(())
}

fn header_map(delivery: &Delivery, format: Format, content_type: &str) -> HeaderMap {
    let mut all = HeaderMap::new();
    all.insert(NATS_MESSAGE_ID, escape_reserved(text::encoded(&delivery.dedupe_id()).into()));
    let add = |name, value: Cow<'_, str>| match name {
        Cow::Borrowed(name) => all.insert(HeaderName::from_static(name), escape_reserved(value)),
        Cow::Owned(_) => all.insert(escape_reserved(name), escape_reserved(value)),
    };
    headers::each(delivery, format, content_type, Charset::PrintableAscii, add);
    all
}

/// Escapes `Nats-`. A server searches the raw header block for its own headers, so a user's text
/// could otherwise act as one, such as `Nats-Rollup`, which purges a stream.
fn escape_reserved(text: Cow<'_, str>) -> String {
    if text.contains("Nats-") { text.replace("Nats-", "%4Eats-") } else { text.into_owned() }
}

/// Why nothing can be published to this subject.
fn problem(subject: &str) -> Option<&'static str> {
    if subject.starts_with('$') {
        Some("a subject that starts with $ belongs to the server; put a prefix before {topic}")
    } else if subject.contains(|c: char| c == ' ' || c.is_control()) {
        Some("a subject cannot hold a space or a control character")
    } else if subject.split('.').any(|part| matches!(part, "" | "*" | ">")) {
        Some("a subject cannot have an empty part or a wildcard")
    } else {
        (subject.len() > MAX_SUBJECT).then_some("a subject can have at most 3000 bytes")
    }
}

/// A stream's acknowledgement. The client's own type is an untagged enum, which serde reads more
/// slowly.
#[derive(Deserialize)]
struct Ack {
    error: Option<Box<jetstream::Error>>,
    stream: Option<IgnoredAny>,
    seq: Option<u64>,
}

fn judge(reply: &Message) -> Outcome {
    if reply.status == Some(StatusCode::NO_RESPONDERS) {
        return Outcome::Failed("no stream takes its subject; create one that does".into());
    }
    let too_large =
        [ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM, ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM];
    match serde_json::from_slice(&reply.payload) {
        Ok(Ack { error: Some(error), .. }) if too_large.contains(&error.error_code()) => {
            Outcome::Rejected(format!("it is too large for the stream: {error}"))
        }
        Ok(Ack { error: Some(error), .. }) => {
            Outcome::Failed(format!("the stream refused it: {error}"))
        }
        // A NATS 2.10 cluster remembers an id even if it failed to store the message, and then
        // answers 0.
        Ok(Ack { stream: Some(_), seq: Some(0), .. }) => {
            Outcome::Unknown("the stream has seen its id, and may not have stored it".into())
        }
        Ok(Ack { stream: Some(_), seq: Some(_), .. }) => Outcome::Delivered,
        _ => Outcome::Unknown("a subscriber answered, and not a stream".into()),
    }
}

//! Publishes to NATS JetStream. A message is delivered once a stream has acknowledged it.

mod server;

use std::{borrow::Cow, sync::Arc};

use async_nats::{
    Client, HeaderMap, HeaderName, Message, Request, RequestError, RequestErrorKind,
    header::NATS_MESSAGE_ID,
    jetstream::{ErrorCode, publish::PublishAck, response::Response},
};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use sendoff_core::{Delivery, Destination, Outcome};
use tokio::sync::mpsc;

use self::server::{Cluster, Connection};
use crate::{
    Format,
    broker::{
        Brokers, Certificates, Error, Hidden, Login, Parcel, Publisher, Template, Url, explain,
        headers::{self, Charset},
    },
    text,
};

/// A server closes the connection over a protocol line of 4,096 bytes.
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
    /// A token, in place of those.
    pub token: Option<Hidden>,
    /// The text of a `.creds` file or an NKey's seed, in place of either.
    pub credentials: Option<Hidden>,
    /// For `tls://` URLs.
    pub tls: Certificates,
}

impl Brokers {
    /// A destination on the cluster that has these servers, each `nats://` or `tls://`.
    pub fn nats(&mut self, urls: &[Url], options: &Options) -> Result<Arc<dyn Destination>, Error> {
        options.subject.check("subject", fault)?;
        let cluster = Cluster::new(urls, options, self)?;
        Ok(self.add(cluster, Nats { subject: options.subject.clone(), format: options.format }))
    }
}

struct Nats {
    subject: Template,
    format: Format,
}

impl Publisher for Nats {
    type Server = Cluster;

    const MAX_BATCH: usize = 128;

    async fn publish(
        &self,
        connection: &Connection,
        parcels: &mut [Parcel<'_>],
    ) -> Result<(), String> {
        let mut letters = Vec::with_capacity(parcels.len());
        for (index, parcel) in parcels.iter_mut().enumerate() {
            let subject = self.subject.fill(&parcel.delivery.envelope.topic);
            if let Some(fault) = fault(&subject) {
                parcel.answer(Outcome::Rejected(fault.into()));
                continue;
            }
            letters.push((index, subject.into_owned(), parcel.delivery.clone()));
            parcel.sending();
        }
        // A request is some twenty allocations, which are much cheaper on the thread that frees them.
        let (count, (tell, mut answers)) = (letters.len(), mpsc::unbounded_channel());
        connection.runtime.spawn(send(
            connection.client.clone(),
            self.format,
            letters,
            tell.clone(),
        ));
        for _ in 0..count {
            let (index, outcome) = answers.recv().await.expect("this keeps a sender");
            parcels[index].answer(outcome?);
        }
        Ok(())
    }
}

async fn send(
    client: Client,
    format: Format,
    letters: Vec<(usize, String, Delivery)>,
    tell: mpsc::UnboundedSender<(usize, Result<Outcome, String>)>,
) {
    let send = |(index, subject, delivery)| {
        client.send_request(subject, request(format, &delivery)).map(move |reply| (index, reply))
    };
    let mut replies: FuturesUnordered<_> = letters.into_iter().map(send).collect();
    while let Some((index, reply)) = replies.next().await {
        _ = tell.send((index, judge(reply)));
    }
}

fn request(format: Format, delivery: &Delivery) -> Request {
    let (content_type, body) = format.encode(delivery);
    let mut all = HeaderMap::new();
    all.insert(NATS_MESSAGE_ID, disarmed(text::encoded(&Parcel::new(delivery).dedupe_id()).into()));
    let add = |name, value: Cow<'_, str>| match name {
        Cow::Borrowed(name) => all.insert(HeaderName::from_static(name), disarmed(value)),
        Cow::Owned(_) => all.insert(disarmed(name), disarmed(value)),
    };
    headers::each(delivery, format, content_type, Charset::PrintableAscii, add);
    Request::new().headers(all).payload(body).timeout(None)
}

/// A server searches the whole block for its own headers, so a user's text could pass for one, such
/// as `Nats-Rollup`, which purges a stream.
fn disarmed(text: Cow<'_, str>) -> String {
    if text.contains("Nats-") { text.replace("Nats-", "%4Eats-") } else { text.into_owned() }
}

/// Why nothing can be published to this subject.
fn fault(subject: &str) -> Option<&'static str> {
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

fn judge(reply: Result<Message, RequestError>) -> Result<Outcome, String> {
    let too_large =
        [ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM, ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM];
    Ok(match reply.map(|reply| serde_json::from_slice::<Response<PublishAck>>(&reply.payload)) {
        // A 2.10 cluster remembers an id before it stores the message, and even if it never does.
        Ok(Ok(Response::Ok(PublishAck { sequence: 0, .. }))) => {
            Outcome::Unknown("the stream has seen its id, and may not have stored it".into())
        }
        Ok(Ok(Response::Ok(_))) => Outcome::Delivered,
        Ok(Ok(Response::Err { error })) if too_large.contains(&error.error_code()) => {
            Outcome::Rejected(format!("it is too large for the stream: {error}"))
        }
        Ok(Ok(Response::Err { error })) => {
            Outcome::Failed(format!("the stream refused it: {error}"))
        }
        Ok(Err(_)) => Outcome::Unknown("a subscriber answered, and not a stream".into()),
        Err(error) => match error.kind() {
            RequestErrorKind::NoResponders => {
                Outcome::Failed("no stream takes its subject; create one that does".into())
            }
            RequestErrorKind::MaxPayloadExceeded => {
                Outcome::Rejected(format!("it is too large for the server: {}", explain(error)))
            }
            _ => return Err(explain(error)),
        },
    })
}

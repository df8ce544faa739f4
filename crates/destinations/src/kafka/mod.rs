//! Produces to Kafka. A message is delivered once every replica that is in sync has it.

mod server;

use std::{num::NonZeroU32, sync::Arc};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{Header, OwnedHeaders},
    producer::{DeliveryFuture, FutureRecord},
};
use sendoff_core::{Destination, Ordering, Outcome};

use self::server::{Cluster, Producer, ProducerKind, Producers};
use crate::{
    Format,
    broker::{
        Brokers, Certificates, Error, Login, Outgoing, Publisher, Template, explain,
        headers::{self, Charset},
    },
};

/// How to produce to Kafka.
#[derive(Clone, Debug)]
pub struct Options {
    /// The Kafka topic of each message. It must exist.
    pub topic: Template,
    /// What the value of a record holds.
    pub format: Format,
    /// The queue's ordering, which decides whether a record's key is the ordering key or the topic.
    pub ordering: Ordering,
    /// The largest record, and batch of records, to send.
    pub max_message_bytes: NonZeroU32,
    /// How batches are compressed.
    pub compression: Compression,
    /// A user and a password, for SASL.
    pub login: Login,
    /// The SASL mechanism for that login.
    pub mechanism: Mechanism,
    /// Whether to use TLS.
    pub secure: bool,
    /// The certificates to use when `secure` is set.
    pub tls: Certificates,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            topic: Template::default(),
            format: Format::Raw,
            ordering: Ordering::Key,
            // This is a Kafka broker's default limit.
            max_message_bytes: const { NonZeroU32::new(1_048_588).unwrap() },
            compression: Compression::None,
            login: Login::default(),
            mechanism: Mechanism::ScramSha512,
            secure: false,
            tls: Certificates::default(),
        }
    }
}

/// A SASL mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    /// `PLAIN`, which sends the password as it is.
    Plain,
    /// `SCRAM-SHA-256`
    ScramSha256,
    /// `SCRAM-SHA-512`
    ScramSha512,
}

/// How batches of records are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// No compression.
    None,
    /// With gzip.
    Gzip,
    /// With Snappy.
    Snappy,
    /// With LZ4.
    Lz4,
}

impl Brokers {
    /// A destination on the cluster that has these brokers, each as `host:port`.
    pub fn kafka(
        &mut self,
        brokers: &[String],
        options: &Options,
    ) -> Result<Arc<dyn Destination>, Error> {
        options.topic.check("topic", problem)?;
        let cluster = Cluster::new(brokers, options, self)?;
        Ok(self.add(cluster, options.clone()))
    }
}

impl Publisher for Options {
    type Server = Cluster;

    async fn publish(
        &self,
        producers: &Producers,
        batch: &mut [Outgoing<'_>],
    ) -> Result<(), String> {
        let kind =
            if batch[0].delivery.hold { ProducerKind::FewRetries } else { ProducerKind::Retrying };
        let refused = self.produce(&*producers.get(kind)?, batch.iter_mut().collect()).await?;
        if !refused.is_empty() {
            // Kafka refuses a whole batch for one bad record. Resend each alone to find which it was.
            let refused = refused.into_iter().map(|(outgoing, _)| outgoing).collect();
            for (outgoing, code) in
                self.produce(&*producers.get(ProducerKind::Unbatched)?, refused).await?
            {
                outgoing.answer(Outcome::Rejected(format!("Kafka refused it: {code}")));
            }
        }
        Ok(())
    }
}

impl Options {
    /// Records each message's answer, and returns those whose batch Kafka refused as too large or
    /// invalid.
    async fn produce<'a, 'b>(
        &self,
        producer: &Producer,
        batch: Vec<&'a mut Outgoing<'b>>,
    ) -> Result<Vec<(&'a mut Outgoing<'b>, Code)>, String> {
        let mut reports = FuturesUnordered::new();
        for outgoing in batch {
            match self.queue(producer, outgoing) {
                Ok(report) => {
                    outgoing.mark_sent();
                    reports.push(report.map(move |report| (outgoing, report)));
                }
                Err(outcome) => outgoing.answer(outcome),
            }
        }
        let mut refused = Vec::new();
        while let Some((outgoing, report)) = reports.next().await {
            match report.map_err(explain)?.map_err(|(error, _)| code(&error)) {
                Ok(_) => outgoing.answer(Outcome::Delivered),
                Err(
                    code @ (Code::MessageSizeTooLarge
                    | Code::MessageBatchTooLarge
                    | Code::InvalidRecord
                    | Code::InvalidDifferentRecord),
                ) => {
                    outgoing.mark_unsent();
                    refused.push((outgoing, code));
                }
                // The connection was closed, and its reason becomes this message's.
                Err(Code::PurgeQueue | Code::PurgeInflight) => {}
                Err(code) => outgoing.answer(judge(code, outgoing.delivery.hold)),
            }
        }
        Ok(refused)
    }

    fn queue(&self, producer: &Producer, outgoing: &Outgoing) -> Result<DeliveryFuture, Outcome> {
        // A Kafka topic has no parts or wildcards, and cannot hold an encoded value.
        let envelope = &outgoing.delivery.envelope;
        let topic =
            self.topic.name_with(envelope, |value| value.into()).map_err(Outcome::Rejected)?;
        if let Some(problem) = problem(&topic) {
            return Err(Outcome::Rejected(problem.into()));
        }
        let (content_type, body) = self.format.encode(outgoing.delivery);
        let mut all = Some(OwnedHeaders::new_with_capacity(10));
        headers::each(outgoing.delivery, self.format, content_type, Charset::Any, |name, value| {
            all = all.take().map(|all| all.insert(Header { key: &name, value: Some(&*value) }));
        });
        let group = outgoing.group(self.ordering);
        let key = group.as_deref();
        let record =
            FutureRecord { key, headers: all, ..FutureRecord::to(&topic).payload(&body[..]) };
        producer.send_result(record).map_err(|(error, _)| match code(&error) {
            Code::MessageSizeTooLarge => {
                Outcome::Rejected("it is too large for max_message_bytes".into())
            }
            code => Outcome::Failed(format!("the client did not take it: {code}")),
        })
    }
}

fn code(error: &KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Unknown)
}

/// A failure is an unknown outcome, unless its code says that nothing was appended.
fn judge(code: Code, hold: bool) -> Outcome {
    let not_appended = match code {
        Code::UnknownTopic
        | Code::UnknownPartition
        | Code::UnknownTopicOrPartition
        | Code::InvalidTopic
        | Code::InvalidTimestamp
        | Code::TopicAuthorizationFailed
        | Code::ClusterAuthorizationFailed => true,
        // These errors are temporary, so an earlier try by the client may have been appended.
        Code::LeaderNotAvailable | Code::NotEnoughReplicas => !hold,
        _ => false,
    };
    if not_appended {
        Outcome::Failed(format!("Kafka refused it: {code}"))
    } else {
        Outcome::Unknown(format!("Kafka did not acknowledge it: {code}"))
    }
}

fn problem(topic: &str) -> Option<&'static str> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let fits = topic.len() <= 249 && !matches!(topic, "" | "." | "..") && topic.bytes().all(legal);
    (!fits).then_some("a Kafka topic is 1 to 249 of A-Z a-z 0-9 . _ -")
}

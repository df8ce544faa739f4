//! Publishes to RabbitMQ. A message is delivered once the broker confirms it without returning it.

mod message;
mod server;

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::future::try_join_all;
use lapin::{
    Confirmation, ErrorKind, ExchangeKind,
    options::ExchangeDeclareOptions,
    protocol::{AMQPErrorKind, AMQPSoftError},
    types::ShortString,
};
use sendoff_core::{Destination, Outcome};

use self::{
    message::{Message, returned_id},
    server::{Connection, Node},
};
use crate::{
    Format,
    broker::{Brokers, Certificates, Error, Login, Outgoing, Publisher, Template, Url, explain},
};

/// How to publish to an exchange.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The exchange, which must exist. The default, `""`, routes to the queue that the routing key
    /// names.
    pub exchange: String,
    /// The routing key of each message.
    pub routing_key: Template,
    /// What the body of a message holds.
    pub format: Format,
    /// A user and a password.
    pub login: Login,
    /// The certificates to use with an `amqps://` URL.
    pub tls: Certificates,
}

impl Brokers {
    /// A destination on the node and virtual host at `url`, which is `amqp://` or `amqps://`.
    pub fn rabbitmq(
        &mut self,
        url: &Url,
        options: &Options,
    ) -> Result<Arc<dyn Destination>, Error> {
        const TOO_LONG: &str = "can have at most 255 bytes";
        options
            .routing_key
            .check("routing_key", |key| ShortString::try_new(key).err().map(|_| TOO_LONG))?;
        let exchange = ShortString::try_new(&options.exchange)
            .map_err(|_| Error::new("exchange", TOO_LONG))?;
        let node = Node::new(url, options, self)?;
        let (routing_key, format) = (options.routing_key.clone(), options.format);
        Ok(self.add(node, RabbitMq { exchange, routing_key, format, accepted_size: 0.into() }))
    }
}

struct RabbitMq {
    exchange: ShortString,
    routing_key: Template,
    format: Format,
    /// The broker has accepted bodies shorter than this since it last refused a message.
    accepted_size: AtomicUsize,
}

impl Publisher for RabbitMq {
    type Server = Node;

    const MAX_BATCH: usize = 256;

    /// The broker refuses a message by closing the channel, which leaves the channel's other messages
    /// unknown. So a risky message is sent alone: the first one, the largest so far, or a retry.
    async fn publish(
        &self,
        connection: &Connection,
        batch: &mut [Outgoing<'_>],
    ) -> Result<(), String> {
        let mut messages = Vec::with_capacity(batch.len());
        for outgoing in batch {
            match Message::new(outgoing.delivery, self, connection.max_frame()) {
                Ok(message) => messages.push((outgoing, message)),
                Err(why) => outgoing.answer(Outcome::Rejected(why)),
            }
        }
        let risk = |(outgoing, message): &(&mut Outgoing, Message)| {
            (outgoing.delivery.envelope.attempts > 0, message.body.len())
        };
        messages.sort_by_key(risk);
        while let Some((retry, largest)) = messages.last().map(risk) {
            let alone = retry || largest >= self.accepted_size.load(Relaxed);
            let mut group = messages.split_off(if alone { messages.len() - 1 } else { 0 });
            let Err(error) = self.publish_group(connection, &mut group).await? else {
                self.accepted_size.fetch_max(largest + 1, Relaxed);
                continue;
            };
            self.accepted_size.store(0, Relaxed);
            let (refusal, why) = refusal(&error);
            let outcome = match refusal.filter(|_| group.len() == 1) {
                _ if !connection.is_open() => return Err(why),
                None => Outcome::Unknown(why),
                Some(AMQPSoftError::PRECONDITIONFAILED) if why.contains("message size") => {
                    Outcome::Rejected(why)
                }
                Some(AMQPSoftError::NOTFOUND) => {
                    group.append(&mut messages);
                    Outcome::Failed(why)
                }
                Some(_) => Outcome::Failed(why),
            };
            group.into_iter().for_each(|(outgoing, _)| outgoing.answer(outcome.clone()));
        }
        Ok(())
    }

    async fn check(&self, connection: &Connection) -> Result<(), String> {
        if self.exchange.is_empty() {
            return Ok(());
        }
        let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
        let (borrowed, name) = (connection.borrow().await?, self.exchange.clone());
        let (kind, arguments) = (ExchangeKind::Direct, Default::default());
        let found = borrowed.channel.exchange_declare(name, kind, passive, arguments);
        match found.await.map_err(|error| refusal(&error)) {
            Ok(()) => connection.give_back(borrowed),
            // The user may be allowed to publish without being allowed to inspect the exchange.
            Err((Some(AMQPSoftError::ACCESSREFUSED), _)) => {}
            Err((_, why)) => return Err(why),
        }
        Ok(())
    }
}

impl RabbitMq {
    /// Publishes a group and records every answer, or records none and returns the inner error.
    ///
    /// The client attaches a returned message to whichever confirm comes next. So the group has its
    /// own channel, and returns are matched by id once all the confirms have arrived.
    async fn publish_group(
        &self,
        connection: &Connection,
        group: &mut [(&mut Outgoing<'_>, Message)],
    ) -> Result<lapin::Result<()>, String> {
        let borrowed = connection.borrow().await?;
        let publishes = group.iter_mut().map(|(outgoing, message)| {
            outgoing.mark_sent();
            message.publish(&borrowed.channel, self.exchange.clone())
        });
        let confirms = match try_join_all(publishes).await {
            Ok(confirms) => confirms,
            Err(error) => return Ok(Err(error)),
        };
        connection.give_back(borrowed);
        let acks: Vec<_> = confirms.iter().map(Confirmation::is_ack).collect();
        let returns = confirms.into_iter().filter_map(Confirmation::take_message);
        let returned: HashSet<_> = returns.map(|message| returned_id(&message)).collect();
        for ((outgoing, _), ack) in group.iter_mut().zip(acks) {
            const NACK: &str = "a queue that it is routed to did not take it, and may be full";
            outgoing.answer(if returned.contains(&outgoing.delivery.envelope.id) {
                Outcome::Failed("no queue is bound to the exchange for its routing key".into())
            } else if ack {
                Outcome::Delivered
            } else if outgoing.delivery.hold {
                // Another of RabbitMQ's queues may have taken the message.
                Outcome::Unknown(NACK.into())
            } else {
                Outcome::Failed(NACK.into())
            });
        }
        Ok(Ok(()))
    }
}

/// The code with which the broker closed a channel, if that is what happened, and the reason.
fn refusal(error: &lapin::Error) -> (Option<AMQPSoftError>, String) {
    if let ErrorKind::ProtocolError(error) = error.kind()
        && let AMQPErrorKind::Soft(kind) = error.kind()
    {
        let why = format!("RabbitMQ closed the channel: {}", error.get_message());
        return (Some(kind.clone()), why);
    }
    (None, explain(error))
}

//! Appends to Redis Streams. A message is delivered once the server has it as [`Durability`] says.

mod server;

use std::{num::NonZeroU32, sync::Arc};

use redis::{Cmd, Value, aio::ConnectionLike};
use sendoff_core::{Delivery, Destination, Outcome};

use self::server::{Connection, Instance};
use crate::{
    Format,
    broker::{
        Brokers, Certificates, Error, Login, Outgoing, Publisher, Template, Url, explain,
        headers::{self, Charset},
    },
};

/// How to append to a stream.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The key of the stream, which Redis creates.
    pub stream: Template,
    /// What the `payload` field holds.
    pub format: Format,
    /// Where an entry must be before it counts as delivered.
    pub durability: Durability,
    /// Trims the stream to about this many entries, whether or not they have been read.
    pub max_length: Option<NonZeroU32>,
    /// A password, and a user if it is not the default one.
    pub login: Login,
    /// The certificates to use with a `rediss://` URL.
    pub tls: Certificates,
}

/// Where an entry must be before it counts as delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    /// On the server's disk. Nothing is sent to a server that would answer before that.
    #[default]
    Disk,
    /// On at least one replica, as Redis's `WAIT` confirms.
    Replica,
    /// Anywhere: the server's reply is enough.
    Reply,
}

impl Brokers {
    /// A destination on the server at `url`, which is `redis://` or `rediss://`.
    pub fn redis(&mut self, url: &Url, options: &Options) -> Result<Arc<dyn Destination>, Error> {
        options.stream.check("stream", |key| key.is_empty().then_some("cannot be empty"))?;
        let instance = Instance::new(url, options, self)?;
        Ok(self.add(instance, options.clone()))
    }
}

impl Publisher for Options {
    type Server = Instance;

    const MAX_BATCH: usize = 256;

    async fn publish(
        &self,
        connection: &Connection,
        batch: &mut [Outgoing<'_>],
    ) -> Result<(), String> {
        // This is a pipeline, not a MULTI. That would sync only once, but with it the test
        // `to_brokers` loses entries when Redis restarts.
        let (mut commands, mut sent) = (redis::pipe(), Vec::with_capacity(batch.len()));
        for outgoing in batch {
            match self.append(outgoing.delivery, connection.max_value) {
                Ok(command) => {
                    commands.add_command(command);
                    outgoing.mark_sent();
                    sent.push(outgoing);
                }
                Err(why) => outgoing.answer(Outcome::Rejected(why)),
            }
        }
        if sent.is_empty() {
            return Ok(());
        }
        let waits = self.durability == Durability::Replica;
        if waits {
            commands.cmd("WAIT").arg(1).arg(0);
        }
        let mut client = connection.client.clone();
        let replies = client.req_packed_commands(&commands, 0, commands.len()).await;
        let replies =
            replies.map_err(|error| format!("no reply after sending: {}", explain(error)))?;
        let durable = !waits || matches!(replies.last(), Some(Value::Int(1..)));
        let mut demoted = false;
        for (outgoing, reply) in sent.into_iter().zip(replies) {
            match reply {
                Value::BulkString(_) if durable => outgoing.answer(Outcome::Delivered),
                Value::ServerError(error) => {
                    demoted |= error.code() == "READONLY";
                    let (code, details) = (error.code(), error.details().unwrap_or_default());
                    outgoing.answer(Outcome::Failed(format!("Redis refused it: {code} {details}")));
                }
                _ => {}
            }
        }
        match (demoted, durable) {
            // Reconnect, since after a failover the host's name may resolve to the new primary.
            (true, _) => Err("the server has become a replica".into()),
            (_, false) => Err("no replica has confirmed it".into()),
            _ => Ok(()),
        }
    }
}

impl Options {
    fn append(&self, delivery: &Delivery, max_value: usize) -> Result<Cmd, String> {
        let (content_type, body) = self.format.encode(delivery);
        if body.len() > max_value {
            let size = body.len();
            return Err(format!(
                "it is too large for the server: {size} bytes, of at most {max_value}"
            ));
        }
        let mut command = Cmd::with_capacity(24, body.len() + 384);
        command.arg("XADD").arg(&*self.stream.name(&delivery.envelope)?);
        if let Some(length) = self.max_length {
            command.arg("MAXLEN").arg("~").arg(length.get());
        }
        command.arg("*").arg("payload").arg(&body[..]);
        headers::each(delivery, self.format, content_type, Charset::Any, |name, value| {
            command.arg(&*name).arg(&*value);
        });
        Ok(command)
    }
}

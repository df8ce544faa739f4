//! Converts a delivery to an AMQP message.

use std::mem;

use bytes::Bytes;
use lapin::{
    BasicProperties, Channel, Confirmation,
    message::BasicReturnMessage,
    options::BasicPublishOptions,
    types::{AMQPValue, FieldTable, ShortString},
};
use sendoff_core::Delivery;

use super::RabbitMq;
use crate::broker::headers::{self, Charset};

const PERSISTENT: u8 = 2;
/// An upper bound on the size of a message's properties, not counting its headers.
const FRAME_OVERHEAD: usize = 1024;

pub(super) struct Message {
    pub(super) body: Bytes,
    routing_key: ShortString,
    properties: BasicProperties,
}

impl Message {
    pub(super) fn new(
        delivery: &Delivery,
        to: &RabbitMq,
        max_frame: usize,
    ) -> Result<Self, String> {
        let envelope = &delivery.envelope;
        let routing_key = ShortString::try_new(to.routing_key.name(envelope)?)
            .map_err(|_| "its routing key has over 255 bytes")?;
        let (content_type, body) = to.format.encode(delivery);
        let (mut table, mut size, mut fits) = (FieldTable::default(), FRAME_OVERHEAD, true);
        headers::each(delivery, to.format, content_type, Charset::Any, |name, value| {
            size += name.len() + value.len() + 6;
            match ShortString::try_new(name) {
                Ok(name) => {
                    _ = table.insert(name, AMQPValue::LongString(value.into_owned().into()))
                }
                Err(_) => fits = false,
            }
        });
        if !fits {
            return Err(
                "a metadata key has over 242 bytes, which is too long for a header's name".into()
            );
        } else if size > max_frame {
            return Err("its metadata is too large for the broker's frame_max".into());
        }

        let mut properties = BasicProperties::default()
            .with_delivery_mode(PERSISTENT)
            .with_timestamp(envelope.created_at.as_second().try_into().unwrap_or_default())
            .with_headers(table);
        // A value that is too long for its property is left out, since the headers also have it.
        let short = |text: &str| ShortString::try_new(text).into_iter();
        properties = short(&envelope.id).fold(properties, BasicProperties::with_message_id);
        properties = short(&envelope.topic).fold(properties, BasicProperties::with_type);
        properties = short(content_type).fold(properties, BasicProperties::with_content_type);
        Ok(Self { body, routing_key, properties })
    }

    /// Publishes the message and waits for the confirm. This takes its fields, so call it only once.
    pub(super) async fn publish(
        &mut self,
        channel: &Channel,
        exchange: ShortString,
    ) -> lapin::Result<Confirmation> {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let (key, properties) = (mem::take(&mut self.routing_key), mem::take(&mut self.properties));
        channel.basic_publish(exchange, key, options, &self.body, properties).await?.await
    }
}

pub(super) fn returned_id(message: &BasicReturnMessage) -> String {
    let table = message.delivery.properties.headers().as_ref();
    let id = table.and_then(|table| table.inner().get(headers::ID)?.as_long_string());
    id.map(ToString::to_string).unwrap_or_default()
}

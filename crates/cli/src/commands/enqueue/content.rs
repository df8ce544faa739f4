//! The options for a message that `sendoff enqueue` and `sendoff debounce` share.

use miette::{Report, Result, miette};
use sendoff::{EnqueueError, NewMessage, postgres::Error};
use serde::de::IgnoredAny;

use crate::output::escaped;

#[derive(clap::Args)]
pub(crate) struct Content {
    /// JSON, or any text with --content-type.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    payload: Option<String>,
    /// The payload's media type [default: application/json]
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// The version of the payload's format [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    payload_version: Option<u16>,
    /// An entry of its metadata. Repeat it for more.
    #[arg(long, value_name = "KEY=VALUE", value_parser = entry)]
    metadata: Vec<(String, String)>,
    /// Messages that share one go one at a time, in order.
    #[arg(long, value_name = "KEY")]
    ordering_key: Option<String>,
}

fn entry(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

impl Content {
    /// Gives these to a message. `missing` is the error if there is no payload.
    pub(crate) fn fill(self, message: &mut NewMessage, missing: &str) -> Result<()> {
        let payload = self.payload.ok_or_else(|| miette!("{missing}"))?;
        if let (None, Err(error)) =
            (&self.content_type, serde_json::from_str::<IgnoredAny>(&payload))
        {
            return Err(miette!("--payload is not JSON ({error}); for text, give --content-type"));
        }
        message.payload = payload.into();
        message.content_type = self.content_type.map(Into::into);
        message.payload_version = self.payload_version;
        message.metadata = self.metadata.into_iter().collect();
        message.ordering_key = self.ordering_key;
        Ok(())
    }
}

/// The error for one message, without its place in a batch.
pub(crate) fn refused(error: Error) -> Report {
    match error {
        Error::Enqueue(EnqueueError::Refused { refusal, .. }) => Report::msg(escaped(refusal)),
        error => Report::msg(escaped(error)),
    }
}

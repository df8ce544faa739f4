//! `sendoff debounce`

use std::time::Duration;

use miette::Result;
use sendoff::NewMessage;
use sendoff_core::text::parse_duration;
use serde_json::json;

use super::enqueue::content::{Content, refused};
use crate::{globals::Globals, output::escaped};

#[derive(clap::Args)]
pub(crate) struct Debounce {
    /// The message's topic.
    #[arg(long)]
    topic: String,
    /// Calls with the same key, topic and tenant are one burst. It is also the default ordering key.
    #[arg(long)]
    key: String,
    /// The message is due this long after the last call: 5s.
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Duration,
    /// Or this long after the first call, if that is sooner.
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_wait: Option<Duration>,
    /// The message's tenant.
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    #[command(flatten)]
    content: Content,
}

impl Debounce {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let mut message = NewMessage::default();
        (message.topic, message.tenant) = (self.topic, self.tenant);
        self.content.fill(&mut message, "give the message's --payload")?;
        let mut debounce = sendoff::Debounce::new(self.key, self.wait);
        debounce.max_wait = self.max_wait;
        let id = globals.database().await?.debounce(message, debounce).await.map_err(refused)?;
        globals.format.print(&json!({ "id": id }), |_| escaped(&id))
    }
}

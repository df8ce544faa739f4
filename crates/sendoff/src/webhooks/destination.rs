//! Makes each attempt of a webhooks queue, and records when an endpoint begins or ceases to fail.

use std::{
    pin::Pin,
    sync::{Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use sendoff_core::{Delivery, Destination, Outcome, Reply, lock, send_each, store::Flow};
use sendoff_postgres::{Database, operations::webhooks::EndpointReport};
use tokio::time::timeout;

use super::{
    Options, Webhooks,
    batcher::Batcher,
    directory::{Directory, Health},
};

/// How long an attempt waits for each of its two calls to the database.
const DATABASE_WAIT: Duration = Duration::from_secs(2);
/// How long a message waits, with no attempt used, if its endpoint cannot be read, and if it cannot be decrypted.
const UNREAD_WAIT: Duration = Duration::from_secs(1);
const UNOPENED_WAIT: Duration = Duration::from_secs(10);
/// Such trouble is logged at most this often.
const WARN_INTERVAL: Duration = Duration::from_mins(1);
/// `sendoff.awaits_recovery` knows the messages that can be recovered by this.
const DISABLED: &str = "the endpoint is disabled";
const GONE: u16 = 410;

pub(crate) struct WebhookDestination {
    webhooks: Webhooks,
    directory: Directory,
    /// Reports can wait for locks, so they have a connection of their own.
    reporting: Database,
    reports: Batcher<EndpointReport, ()>,
    warned_at: Mutex<Option<Instant>>,
}

impl WebhookDestination {
    pub(crate) fn new(webhooks: &Webhooks) -> Self {
        let database = &webhooks.0.database;
        let reading = database.apart_prepared("sendoff webhooks read", 1, DATABASE_WAIT);
        Self {
            webhooks: webhooks.clone(),
            directory: Directory::new(webhooks.clone(), reading),
            reporting: database.apart("sendoff webhooks report", 1, DATABASE_WAIT),
            reports: Batcher::new(),
            warned_at: Mutex::default(),
        }
    }

    async fn deliver(&self, delivery: &Delivery) -> (Outcome, Reply) {
        let unsent = |outcome| (outcome, Reply::default());
        let flow = delivery.endpoint.unwrap_or(Flow::NONE);
        let lookup = timeout(DATABASE_WAIT, self.directory.get(flow)).await;
        let known = match lookup.unwrap_or_else(|_| Err("the database is slow".into())) {
            Ok(Some(known)) if known.disabled => {
                return unsent(Outcome::Discarded(DISABLED.into()));
            }
            Ok(Some(known)) => known,
            Ok(None) if flow == Flow::NONE => {
                return unsent(
                    self.postpone("the database has it as an ordinary queue".into(), UNOPENED_WAIT),
                );
            }
            Ok(None) => return unsent(Outcome::Discarded("the endpoint was deleted".into())),
            Err(why) => {
                return unsent(
                    self.postpone(format!("the endpoint cannot be read: {why}"), UNREAD_WAIT),
                );
            }
        };
        let recipient = match &*known.opened {
            Ok(opened) if delivery.envelope.tenant.as_ref() == Some(&opened.tenant) => {
                &opened.recipient
            }
            Ok(_) => return unsent(Outcome::Rejected("the endpoint is another tenant's".into())),
            Err(error) => return unsent(self.postpone(error.to_string(), UNOPENED_WAIT)),
        };
        let (outcome, reply) = self.webhooks.0.sender.send(recipient, delivery, false).await;
        let gone = reply.status() == Some(GONE);
        let (health, error) = match &outcome {
            Outcome::Delivered => (Health::Up, None),
            Outcome::Failed(why) | Outcome::Throttled(why, _) | Outcome::Unknown(why) => {
                (Health::Failing, Some(why))
            }
            _ => return (outcome, reply),
        };
        let is_news = known.reported.swap(health as u8, Relaxed) != health as u8;
        if is_news || gone {
            let report = EndpointReport {
                flow: flow.0,
                revision: known.revision,
                error: error.cloned(),
                gone,
            };
            _ = Box::pin(timeout(DATABASE_WAIT, self.reports.call(report, |all| self.record(all))))
                .await;
        }
        // A 410 is a failure like any other, since the URL may have changed meanwhile. If it has
        // disabled the endpoint, the retry finds that out.
        if gone {
            self.directory.forget(flow);
        }
        (outcome, reply)
    }

    /// A report that is lost is made again by a later attempt, once the endpoint has been read again.
    async fn record(&self, reports: Vec<EndpointReport>) -> Vec<()> {
        let Options { disable_after, endpoint_topic, .. } = self.webhooks.options();
        let recorded =
            self.reporting.report_endpoints(&reports, *disable_after, endpoint_topic.as_deref());
        if let Err(error) = recorded.await {
            self.warn(&format!("the health of its endpoints was not recorded: {error}"));
        }
        vec![(); reports.len()]
    }

    fn postpone(&self, why: String, wait: Duration) -> Outcome {
        self.warn(&format!("messages are waiting, since {why}"));
        Outcome::Postponed(why, wait)
    }

    fn warn(&self, text: &str) {
        let mut warned_at = lock(&self.warned_at);
        if warned_at.is_none_or(|at| at.elapsed() > WARN_INTERVAL) {
            *warned_at = Some(Instant::now());
            tracing::warn!("{}: {text}", self.webhooks.name());
        }
    }
}

#[async_trait]
impl Destination for WebhookDestination {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        self.send_with_replies(batch, &mut Vec::new()).await
    }

    fn send_with_replies<'a>(
        &'a self,
        batch: &'a [Delivery],
        replies: &'a mut Vec<Reply>,
    ) -> Pin<Box<dyn Future<Output = Vec<Outcome>> + Send + 'a>> {
        send_each(batch, replies, |delivery| self.deliver(delivery))
    }

    fn time_limit(&self, timeout: Duration) -> Duration {
        timeout + DATABASE_WAIT * 2
    }

    fn connects_for_each_attempt(&self) -> bool {
        true
    }

    async fn check(&self) -> Result<(), String> {
        let checked = self.webhooks.check_keys(&self.reporting).await;
        checked.map_err(|error| error.to_string())?.map(drop)
    }
}

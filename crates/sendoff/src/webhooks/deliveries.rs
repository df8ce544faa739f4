//! Seeing and repeating an endpoint's deliveries, and sending it a test event.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use sendoff_core::{Delivery, Envelope, KeptReply, Outcome, State};
use sendoff_postgres::operations::{Cursor, Moment, Paged};
use serde::{Serialize, Serializer};
use serde_json::json;

use super::{
    DeliveryFilter, Result, TenantWebhooks, WebhookDelivery, WebhooksError, invalid, keys::new_id,
};

/// The most deliveries in a page.
const MAX_PAGE: u16 = 200;
/// A recovery stops after looking at this many pages of 2,000 deliveries, or after this long.
const MAX_RECOVERY: (usize, Duration) = (50, Duration::from_secs(10));
const TEST_TOPIC: &str = "webhook.test";
const TEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A delivery, with its request.
#[derive(Clone, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct DeliveryDetail {
    /// The delivery.
    #[serde(flatten)]
    pub delivery: WebhookDelivery,
    /// There is none before its first attempt has ended, or once its payload is no longer kept.
    pub request: Option<WebhookRequest>,
}

/// A request as it would be sent now, without the timestamp and signatures, which differ each time.
#[derive(Clone, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct WebhookRequest {
    /// The endpoint's URL.
    pub url: String,
    /// The endpoint's own headers have `***` as their values.
    pub headers: BTreeMap<String, String>,
    /// The message's payload. In JSON it is base64.
    #[serde(serialize_with = "base64")]
    #[cfg_attr(feature = "openapi", schema(value_type = String))]
    pub body: Vec<u8>,
}

/// What a recovery has done.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Recovery {
    /// How many deliveries are to be sent again, or sooner.
    pub deliveries: u64,
    /// If there were too many to look at, the time to recover from next.
    pub next: Option<Moment>,
}

/// What became of a test event.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TestResult {
    /// The event's `webhook-id`.
    pub message_id: String,
    /// The endpoint answered with a 2xx status.
    pub delivered: bool,
    /// Its status, if it answered.
    pub status: Option<u16>,
    /// How long it took.
    pub duration_ms: f64,
    /// Why it was not delivered.
    pub reason: Option<String>,
    /// The start of the reply.
    pub reply: Option<KeptReply>,
}

impl TenantWebhooks {
    /// An endpoint's deliveries, newest first and at most 200. A page that is short, or empty, can
    /// still have a cursor.
    pub async fn deliveries(
        &self,
        id: &str,
        filter: Option<DeliveryFilter>,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<WebhookDelivery>> {
        self.scope.deliveries(id, filter, from, limit.min(MAX_PAGE)).await
    }

    /// One of an endpoint's deliveries.
    pub async fn delivery(&self, id: &str, delivery: &str) -> Result<DeliveryDetail> {
        let sequence = sequence(delivery);
        let (delivery, envelope) = self.scope.delivery(id, sequence).await?;
        let is_withdrawn = matches!(delivery.state, State::Cancelled | State::Erased);
        let Some(envelope) = envelope.filter(|_| !delivery.attempts.is_empty() && !is_withdrawn)
        else {
            return Ok(DeliveryDetail { delivery, request: None });
        };
        let (secrets, mut sent) =
            (self.open(&self.scope.get(id).await?.row)?, Delivery::new(self.queue(), envelope));
        sent.sequence = sequence;
        let headers =
            self.webhooks.0.sender.headers(&secrets.recipient()?, &sent).unwrap_or_default();
        let headers = headers.iter().map(|(name, value)| {
            let shown = value.to_str().ok().filter(|_| !value.is_sensitive());
            (name.to_string(), shown.unwrap_or("***").into())
        });
        let request = WebhookRequest {
            url: secrets.url,
            headers: headers.collect(),
            body: sent.envelope.payload.into(),
        };
        Ok(DeliveryDetail { delivery, request: Some(request) })
    }

    /// Has one delivery sent again, under the same `webhook-id`. It may be missed, retrying or delivered.
    pub async fn retry(&self, id: &str, delivery: &str) -> Result<()> {
        self.scope.retry(id, sequence(delivery)).await
    }

    /// Has everything sent that the endpoint has missed since a time, and brings its retries forward.
    pub async fn recover(&self, id: &str, since: Moment) -> Result<Recovery> {
        let (began, mut action) = (Instant::now(), None);
        let mut recovery = Recovery { deliveries: 0, next: Some(Moment(since.0.max(1))) };
        for _ in 0..MAX_RECOVERY.0 {
            let Some(Moment(from)) = recovery.next.filter(|_| began.elapsed() < MAX_RECOVERY.1)
            else {
                break;
            };
            let (action_id, count, last) = self.scope.recover(id, from - 1, action).await?;
            action = Some(action_id);
            recovery.deliveries += u64::from(count.unsigned_abs());
            recovery.next = last.map(|last| Moment(last + 1));
        }
        Ok(recovery)
    }

    /// Sends a signed test event from this process, even to a disabled endpoint, and waits for the
    /// answer. It is not stored or retried, and does not count towards the endpoint's health.
    pub async fn test(&self, id: &str, topic: Option<&str>) -> Result<TestResult> {
        let (inner, topic) = (&self.webhooks.0, topic.unwrap_or(TEST_TOPIC));
        if !(1..=255).contains(&topic.len()) {
            return Err(invalid("topic", "must have 1 to 255 bytes"));
        }
        let recipient = self.open(&self.scope.get(id).await?.row)?.recipient()?;
        let busy =
            |_| WebhooksError::TooFrequent("too many test events are under way; try again".into());
        let _turn = inner.tests.try_acquire().map_err(busy)?;
        self.scope.count_test().await?;

        let (message_id, now) = (new_id::<12>("test"), Timestamp::now());
        let payload =
            json!({ "type": topic, "timestamp": now, "test": true, "data": {} }).to_string();
        let mut delivery =
            Delivery::new(self.queue(), Envelope::new(&*message_id, topic, payload, now));
        (delivery.timeout, delivery.envelope.tenant) = (TEST_TIMEOUT, Some(self.tenant().into()));
        let began = Instant::now();
        let (outcome, reply) = inner.sender.send(&recipient, &delivery, true).await;
        Ok(TestResult {
            message_id,
            delivered: outcome == Outcome::Delivered,
            status: reply.status(),
            duration_ms: began.elapsed().as_secs_f64() * 1e3,
            reason: outcome.reason().map(Into::into),
            reply: reply.kept().cloned(),
        })
    }
}

/// No delivery has the sequence 0, so an id that is not a number is simply not found.
fn sequence(delivery: &str) -> i64 {
    delivery.parse().unwrap_or(0)
}

fn base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

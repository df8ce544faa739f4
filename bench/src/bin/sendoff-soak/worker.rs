//! Workers, which pull jobs from any relay. They complete some in SQL, and settle the rest over HTTP.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use hyper::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    api::{self, WORKER_TOKEN, any_relay},
    effects,
    ledger::{Arrival, timing::Timing},
    message::{JOBS, Message, QUEUES, now_micros},
    relays::{LEASE, Relay, TIMEOUT},
    world::{POLL, Session, World, is_disconnection, lock, retry},
};

pub(crate) const WORKERS: usize = 6;
/// This worker takes one job at a time, and holds it for longer than a relay's lease.
const SLOW_WORKER: usize = 0;
const EXTENSION: Duration = Duration::from_secs(30);
const NOT_HELD: &str = "SD060";

/// What a fault does to a worker that has claims.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mishap {
    /// It ends with its claims open, and with a transaction that has completed one of them.
    Dies,
    /// It goes on only when its claims have run out.
    Stalls,
    /// The replies to its settlement are lost, to the relay and to itself.
    LosesReply,
}

struct Claim {
    token: String,
    message: Message,
}

impl Claim {
    /// All the jobs of a key take effect in the same way, so that the rows show their order.
    fn has_row(&self) -> bool {
        self.message.key.unwrap_or(self.message.number).is_multiple_of(2)
    }
}

pub(crate) struct Worker<'a> {
    world: &'a World,
    index: usize,
    random: Rng,
    session: Session,
}

impl<'a> Worker<'a> {
    pub(crate) fn new(world: &'a World, index: usize, random: Rng) -> Self {
        Self { world, index, random, session: Session::default() }
    }

    pub(crate) async fn run(mut self, stop: &CancellationToken) -> Result<()> {
        while !stop.is_cancelled() {
            let claims = self.claim().await?;
            if claims.is_empty() {
                sleep(POLL).await;
            } else if self.index == SLOW_WORKER {
                self.hold(&claims[0]).await?;
                self.work(&claims, None).await?;
            } else {
                let mishap = lock(&self.world.mishaps).pop();
                self.work(&claims, mishap).await?;
            }
        }
        Ok(())
    }

    /// Returns no claims if the call fails.
    async fn claim(&mut self) -> Result<Vec<Claim>> {
        let max = if self.index == SLOW_WORKER { 1 } else { self.random.usize(1..=30) };
        let (relay, start) = (any_relay(self.world), Instant::now());
        let (path, body) =
            (format!("queues/{}/claim", QUEUES[JOBS]), json!({ "max": max, "wait": "500ms" }));
        let answer = self.call(relay, &path, &body).await.unwrap_or_default();
        let may_be_late = relay.may_be_late() || start.elapsed() > TIMEOUT / 2;
        let timing = Timing { at: now_micros(), may_be_late };

        let read = |claim: &Value| {
            let text =
                |path| claim.pointer(path).and_then(Value::as_str).context("a malformed claim");
            let message: Message =
                serde_json::from_slice(&BASE64_STANDARD.decode(text("/message/payload")?)?)?;
            let tenant = text("/message/tenant").ok();
            ensure!(
                tenant == message.tenant.as_deref(),
                "job {} came for {tenant:?}",
                message.number
            );
            let sequence = claim["sequence"].as_i64().context("a claim has no sequence")?;
            let (claim, mut ledger) =
                (Claim { token: text("/token")?.into(), message }, self.world.ledger());
            ledger.arrive(&Arrival { message: &claim.message, queue: JOBS, sequence, timing })?;
            if claim.has_row() {
                ledger.effects.expect(claim.message.number);
            }
            Ok(claim)
        };
        answer["claims"].as_array().into_iter().flatten().map(read).collect()
    }

    /// Extends a claim, and checks a while later that it is still held, whatever befell the relays.
    async fn hold(&mut self, claim: &Claim) -> Result<()> {
        let length = (LEASE * 2).mul_f64(self.random.f64().powi(2));
        let body = &json!({ "tokens": [claim.token], "for": format!("{EXTENSION:?}") });
        let extend = async || {
            let answer = retry(|| self.call(any_relay(self.world), "claims/extend", body)).await?;
            anyhow::Ok(answer["held"] == body["tokens"])
        };
        let start = Instant::now();
        if extend().await? {
            sleep(length).await;
            let is_kept = extend().await? || start.elapsed() > EXTENSION;
            ensure!(is_kept, "the extended claim on job {} was lost", claim.message.number);
            self.world.ledger().count_event("claim extended");
        }
        Ok(())
    }

    async fn work(&mut self, claims: &[Claim], mishap: Option<Mishap>) -> Result<()> {
        match mishap {
            Some(Mishap::Dies) => {
                _ = self
                    .session
                    .client(&self.world.producers_url)
                    .await?
                    .batch_execute(&begin(&claims[0]))
                    .await;
                self.session.close();
                self.world.ledger().count_event("worker died");
                return Ok(());
            }
            Some(Mishap::Stalls) => {
                sleep(TIMEOUT * 2).await;
                self.world.ledger().count_event("worker stalled");
            }
            Some(Mishap::LosesReply) | None => {}
        }
        let mut ends = Vec::new();
        for claim in claims {
            let outcome = match self.random.u8(..100) {
                0 => "retry",
                1 => "release",
                2 => "snooze",
                _ if claim.has_row() => self.complete(claim).await?,
                _ => {
                    self.world.ledger().accept(claim.message.number, JOBS);
                    "delivered"
                }
            };
            let after = (outcome == "snooze").then_some("200ms");
            ends.push(json!({ "token": claim.token, "outcome": outcome, "after": after }));
        }
        if mishap == Some(Mishap::LosesReply) {
            let relay = any_relay(self.world);
            relay.network.drop_reply_to("settle_claims");
            _ = self.settle(relay, claims, &ends).await;
            self.world.ledger().count_event("settlement repeated");
        }
        retry(|| self.settle(any_relay(self.world), claims, &ends)).await
    }

    /// Commits a job's effect with its outcome. Returns an outcome that must then change nothing if it did.
    async fn complete(&mut self, claim: &Claim) -> Result<&'static str> {
        let client = self.session.client(&self.world.producers_url).await?;
        let transaction = async {
            client.batch_execute(&begin(claim)).await?;
            self.world.ledger().accept(claim.message.number, JOBS);
            client.batch_execute("commit").await
        };
        match transaction.await {
            Ok(()) => Ok("retry"),
            Err(error) if error.code().is_some_and(|code| code.code() == NOT_HELD) => {
                _ = client.batch_execute("rollback").await;
                self.world.ledger().count_event("stale claim refused");
                Ok("retry")
            }
            Err(error) if is_disconnection(&error) => {
                self.session.close();
                Ok("unknown")
            }
            Err(error) => Err(error).context("a worker's statement failed"),
        }
    }

    /// Settles claims, and counts each `delivered` that is recorded as an effect.
    async fn settle(&self, relay: &Relay, claims: &[Claim], ends: &[Value]) -> Result<()> {
        let answer = self.call(relay, "claims/settle", &json!({ "claims": ends })).await?;
        let (recorded, mut ledger) =
            (answer["recorded"].as_array().context("a malformed answer")?, self.world.ledger());
        for (claim, end) in claims.iter().zip(ends) {
            if end["outcome"] == "delivered" && recorded.contains(&end["token"]) {
                let recorded = ledger.effects.record(claim.message.number, None);
                ledger.note(recorded);
                ledger.count_event("job settled over HTTP");
            }
        }
        Ok(())
    }

    async fn call(&self, relay: &Relay, path: &str, body: &Value) -> Result<Value> {
        timeout(TIMEOUT, api::call(self.world, relay, WORKER_TOKEN, (Method::POST, path), body))
            .await?
    }
}

/// All of a job's transaction but its commit.
fn begin(Claim { token, message }: &Claim) -> String {
    format!("begin; {}; select sendoff.complete('{token}')", effects::insert(message))
}

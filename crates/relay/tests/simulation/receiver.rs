//! The destination: it records every visit, and answers as the world's script says.

use std::{future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use sendoff_core::{
    Coverage, Delivery, Destination, OnUnknown, Outcome, Reconciler, Resolution, State,
    store::Action,
};
use tokio::time::sleep;

use crate::{
    chance,
    history::{Event, Visit},
    ms,
    network::Link,
    routing::takes,
    world::DELETED,
};

/// By this long after a change of policy, a relay has heard of it or has lost its lease.
const HEARD: Duration = Duration::from_secs(8);

pub(crate) enum Reply {
    After(Duration, Outcome),
    Hang,
    Panic,
    /// Takes the relay's process down.
    Kill,
}

impl Reply {
    pub(crate) fn delivered(millis: u64) -> Self {
        Self::After(ms(millis), Outcome::Delivered)
    }

    pub(crate) fn failed(millis: u64) -> Self {
        Self::After(ms(millis), Outcome::Failed("500".into()))
    }
}

pub(crate) struct Receiver(pub(crate) Arc<Link>, pub(crate) Option<Coverage>);

/// A visit under way. It ends when this is dropped, with or without an outcome.
struct Open<'a>(&'a Link, usize);

impl Receiver {
    fn begin(&self, delivery: &Delivery) -> (Open<'_>, Reply) {
        let (world, Delivery { envelope, queue, sequence, .. }) = (&self.0.world, delivery);
        let claim = (queue.to_string(), envelope.id.clone(), *sequence);
        let deleted = world.truth().last_claims.contains(&claim);
        let (queue, fault) =
            if deleted { (DELETED, None) } else { (&**queue, self.fault(delivery)) };
        self.0.status().in_flight += 1;

        let mut truth = world.truth();
        truth.faults.extend(fault.map(|fault| format!("{queue} {} {fault}", envelope.id)));
        let index = truth.visits.len();
        truth.visits.push(Visit {
            queue: queue.to_string(),
            id: envelope.id.clone(),
            tenant: envelope.tenant.clone(),
            cause: envelope
                .metadata
                .get("cause-id")
                .filter(|_| envelope.topic == "after.delivered")
                .cloned(),
            sequence: *sequence,
            attempts: envelope.attempts,
            start: world.store.now(),
            end: world.store.now(),
            outcome: None,
        });
        truth.events.push(Event::Start(index));
        let visits = truth.visits_of.entry((queue.to_string(), envelope.id.clone())).or_default();
        let before = visits.len();
        visits.push(index);
        drop(truth);
        (Open(&self.0, index), (world.script)(world, delivery, before))
    }

    /// What is wrong with a delivery that shows at the moment when it arrives.
    fn fault(
        &self,
        Delivery { envelope, queue, timeout, hold, .. }: &Delivery,
    ) -> Option<&'static str> {
        let world = &self.0.world;
        let (truth, trusts) = (world.truth(), !world.settings.rewinds);
        let message = truth.messages.get(&envelope.id);
        let state = world.store.status(queue, &envelope.id).map(|status| status.state);
        let newest = truth.policies.get(&**queue).and_then(|policies| policies.last());
        let outdated = newest.is_some_and(|(since, policy)| {
            let wanted = (policy.timeout, policy.on_unknown == OnUnknown::Hold);
            world.store.now().since(*since) > HEARD && (*timeout, *hold) != wanted
        });
        let after = newest.and_then(|(_, policy)| policy.expire_after);
        let expiry = after.map(|after| envelope.available_at.max(envelope.created_at) + after);
        let latest = (world.store.now() - world.skew()).timestamp();
        if message.is_some_and(|message| message.committed.is_none()) {
            Some("was sent, and has not committed")
        } else if message.is_some_and(|message| message.envelope.payload != envelope.payload) {
            Some("has another payload")
        } else if expiry.into_iter().chain(envelope.expires_at).any(|at| at < latest) {
            Some("started after its expiry")
        } else if outdated {
            Some("was sent under an old policy")
        } else if trusts && truth.dropped.contains_key(&(queue.to_string(), envelope.id.clone())) {
            Some("was sent after a command to drop it")
        } else if self.1.as_ref().is_some_and(|it| !takes(&it.handled, &envelope.topic)) {
            Some("has a topic that the receiver does not handle")
        } else if trusts && state != Some(State::InFlight) {
            Some("started without a durable claim")
        } else if trusts && world.store.now() >= self.0.status().lease_end {
            Some("started after its relay's lease ended")
        } else {
            None
        }
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let (world, mut status) = (&self.0.world, self.0.status());
        let (mut truth, now) = (world.truth(), world.store.now());
        status.in_flight -= 1;
        if now >= status.lease_end && !world.settings.rewinds {
            truth.faults.push("an attempt outlived its relay's lease".into());
        }
        truth.visits[self.1].end = now;
        truth.events.push(Event::End(self.1));
    }
}

#[async_trait]
impl Destination for Receiver {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        if self.0.status().killed {
            return pending().await;
        }
        if batch.len() > self.max_batch() {
            self.0.world.truth().faults.push("a batch was too large".into());
        }
        let (visits, replies): (Vec<_>, Vec<_>) = batch.iter().map(|one| self.begin(one)).unzip();
        if replies.iter().any(|reply| matches!(reply, Reply::Kill)) {
            self.0.kill();
        }
        let (mut outcomes, mut longest) = (Vec::new(), Duration::ZERO);
        for reply in replies {
            match reply {
                Reply::After(wait, outcome) => {
                    longest = longest.max(wait);
                    outcomes.push(outcome);
                }
                Reply::Hang | Reply::Kill => return pending().await,
                Reply::Panic => {
                    for visit in &visits {
                        let unknown = Outcome::Unknown("panic".into());
                        self.0.world.truth().visits[visit.1].outcome = Some(unknown);
                    }
                    // Unlike `panic!`, this prints nothing.
                    std::panic::resume_unwind(Box::new(()))
                }
            }
        }
        if !longest.is_zero() {
            sleep(longest).await;
        }
        for (visit, outcome) in visits.iter().zip(&outcomes) {
            self.0.world.truth().visits[visit.1].outcome = Some(outcome.clone());
        }
        outcomes
    }

    fn coverage(&self) -> Option<Coverage> {
        self.1.clone()
    }

    fn max_batch(&self) -> usize {
        self.0.world.settings.batch.unwrap_or(1)
    }
}

#[async_trait]
impl Reconciler for Receiver {
    async fn reconcile(&self, delivery: &Delivery) -> Option<Resolution> {
        sleep(ms(fastrand::u64(..20))).await;
        let mut truth = self.0.world.truth();
        if !truth.healed && chance(0.3) {
            return None;
        }
        let (queue, id) = (delivery.queue.to_string(), delivery.envelope.id.clone());
        let resolution = match truth.visits(&queue, &id).last().and_then(|v| v.outcome.as_ref()) {
            Some(Outcome::Delivered) => Resolution::Delivered,
            Some(Outcome::Rejected(_)) => Resolution::Dead,
            _ => Resolution::Retry,
        };
        truth.command(&queue, &id, Action::Resolve(resolution), Some(State::InFlight));
        Some(resolution)
    }
}

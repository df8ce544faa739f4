//! A message that is being published. Whether it has been sent decides what an error means for it.

use std::{borrow::Cow, error::Error, iter};

use sendoff_core::{Delivery, Ordering, Outcome};

use super::names::as_part;
use crate::{text::clean, tls::with_advice};

pub(crate) struct Outgoing<'a> {
    pub(crate) delivery: &'a Delivery,
    stage: Stage,
}

enum Stage {
    Unsent,
    Sent,
    Answered(Outcome),
}

impl<'a> Outgoing<'a> {
    pub(crate) fn new(delivery: &'a Delivery) -> Self {
        Self { delivery, stage: Stage::Unsent }
    }

    /// The key or topic within which the broker must keep this message in order. It starts with the
    /// tenant, so that one tenant's message cannot hold up or replace another's.
    pub(crate) fn group(&self, ordering: Ordering) -> Option<Cow<'a, str>> {
        let envelope = &self.delivery.envelope;
        let by_topic = ordering == Ordering::Topic;
        let key = if by_topic { &envelope.topic } else { envelope.ordering_key.as_ref()? };
        Some(match &envelope.tenant {
            Some(tenant) => format!("{}/{key}", as_part(tenant)).into(),
            None => key.into(),
        })
    }

    /// Call this before handing the message to the client. From then on, silence means an unknown
    /// outcome.
    pub(crate) fn mark_sent(&mut self) {
        self.stage = Stage::Sent;
    }

    /// Records that the broker certainly did not take the message, so it is safe to send again.
    pub(crate) fn mark_unsent(&mut self) {
        self.stage = Stage::Unsent;
    }

    pub(crate) fn answer(&mut self, outcome: Outcome) {
        self.stage = Stage::Answered(outcome);
    }

    /// The broker's answer or, if there was none, a failure or unknown outcome with the reason `why`.
    pub(super) fn outcome(self, why: &str) -> Outcome {
        match self.stage {
            Stage::Unsent => Outcome::Failed(clean(why)),
            Stage::Sent => Outcome::Unknown(clean(why)),
            Stage::Answered(Outcome::Failed(why)) => Outcome::Failed(clean(&why)),
            Stage::Answered(Outcome::Unknown(why)) => Outcome::Unknown(clean(&why)),
            Stage::Answered(Outcome::Rejected(why)) => Outcome::Rejected(clean(&why)),
            Stage::Answered(outcome) => outcome,
        }
    }
}

/// An error's text followed by its causes, skipping any cause that the text already includes.
pub(crate) fn explain(error: impl Error) -> String {
    let causes = iter::successors(error.source(), |&cause| cause.source());
    let text = causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    });
    with_advice(text)
}

/// The SHA-256 of `text` in hexadecimal, for brokers that restrict the length or characters of a name.
pub(crate) fn digest(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

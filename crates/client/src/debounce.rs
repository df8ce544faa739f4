//! Turning a burst of calls into one message.

use std::time::Duration;

use sendoff_core::{MAX_DURATION, Time};

use crate::{
    Limits, NewMessage, Refusal,
    rules::{check_text, require},
};

/// Which calls of [`Producer::debounce`](crate::Producer::debounce) are one burst, and when its
/// message is due.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Debounce {
    /// Calls with the same key, topic and tenant are one burst. It is also the default ordering key.
    pub key: String,
    /// The message is due this long after the last call.
    pub wait: Duration,
    /// Or this long after the first call, if that is sooner.
    pub max_wait: Option<Duration>,
}

impl Debounce {
    /// A burst that ends once `wait` has passed with no call.
    pub fn new(key: impl Into<String>, wait: Duration) -> Self {
        Self { key: key.into(), wait, max_wait: None }
    }

    /// Ends the burst this long after its first call, however many more come.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait: Some(max_wait), ..self }
    }

    /// When the message is due after a call at `now`, in a burst whose first call was at `began`.
    pub fn due(&self, began: Time, now: Time) -> Time {
        (now + self.wait).min(began + self.max_wait.unwrap_or(Duration::MAX))
    }

    pub(crate) fn check(&self, message: &NewMessage, limits: &Limits) -> Result<(), Refusal> {
        let limit = limits.ordering_key_bytes;
        require((1..=limit).contains(&self.key.len()), Refusal::DebounceKeyLength { limit })?;
        require(self.wait <= MAX_DURATION, Refusal::Wait)?;
        let allowed = self.wait..=MAX_DURATION;
        require(self.max_wait.is_none_or(|most| allowed.contains(&most)), Refusal::MaxWait)?;
        check_text("key", &self.key)?;
        let is_set = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
        let given = [
            ("id", message.id.is_some()),
            ("idempotency_key", is_set(&message.idempotency_key)),
            ("idempotency_scope", is_set(&message.idempotency_scope)),
            ("if_duplicate", message.if_duplicate.is_some()),
            ("available_at", message.available_at.is_some()),
            ("created_at", message.created_at.is_some()),
            ("expires_at", message.expires_at.is_some()),
        ];
        given
            .into_iter()
            .try_for_each(|(field, set)| require(!set, Refusal::NotDebounced { field }))
    }
}

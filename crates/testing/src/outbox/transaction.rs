//! A producer's transaction, with the rules of `sendoff.enqueue`, `sendoff.debounce` and `sendoff.amend`.

use std::{
    collections::{HashMap, HashSet},
    fmt,
};

use sendoff_client::{
    Amended, Checked, Debounce, DriverError, Due, Enqueue, EnqueueError, Enqueued, IfDuplicate,
    NewMessage, Producer, Refusal,
};
use sendoff_core::{Envelope, State, Time};
use sendoff_relay::memory::{MemoryStore, Status, Transaction};
use sendoff_schema::Schema;

use super::{Outbox, keys::Unique};
use crate::{Messages, lock, messages::IN_TRANSACTION};

/// An open transaction of an [`Outbox`]. Dropping it rolls it back.
///
/// As in PostgreSQL, it waits for another open transaction that has the same idempotency key or
/// given id, and a refusal that only the database could make aborts it.
pub struct MemoryTransaction {
    outbox: Outbox,
    /// None once it is aborted.
    open: Option<Transaction>,
    keys: HashSet<Unique>,
    /// The id of the message of each burst that it has added to.
    bursts: HashMap<Unique, String>,
    /// What it has enqueued or amended, each with whether it is cancelled.
    written: Vec<(Envelope, bool)>,
}

impl MemoryTransaction {
    pub(super) fn begin(outbox: Outbox) -> Self {
        let open = Some(outbox.store(MemoryStore::begin));
        Self { outbox, open, keys: HashSet::new(), bursts: HashMap::new(), written: Vec::new() }
    }

    /// What it has enqueued or rescheduled, and has not cancelled.
    pub fn enqueued(&self) -> Messages {
        let kept = self.written.iter().filter(|(_, cancelled)| !cancelled);
        Messages::new(IN_TRANSACTION, kept.map(|(message, _)| message.clone()).collect())
    }

    /// Commits. It fails if a refusal has aborted the transaction, where most drivers would roll
    /// back and report success.
    pub fn commit(mut self) -> Result<(), EnqueueError> {
        let open = self.open.take().ok_or_else(aborted)?;
        self.outbox.store(|_| open.commit());
        lock(&self.outbox.0.keys.bursts).extend(self.bursts.drain());
        self.outbox.0.keys.end(&mut self.keys, true);
        Ok(())
    }

    /// Leaves no trace of it, as dropping it does.
    pub fn rollback(self) {}

    fn abort(&mut self) {
        self.outbox.store(|_| self.open = None);
        self.outbox.0.keys.end(&mut self.keys, false);
        self.written.clear();
    }

    fn with_open(&mut self, write: impl FnOnce(&mut Transaction)) -> Result<(), EnqueueError> {
        self.outbox.store(|_| self.open.as_mut().map(write).ok_or_else(aborted))
    }

    async fn add(&mut self, checked: Checked) -> Result<Enqueued, EnqueueError> {
        self.with_open(|_| {})?;
        let added = self.try_add(&checked).await;
        added.inspect_err(|_| self.abort())
    }

    async fn try_add(&mut self, message: &NewMessage) -> Result<Enqueued, EnqueueError> {
        let mut envelope = self.database().envelope(message.clone())?;
        if message.available_at.is_none() {
            envelope.available_at = envelope.available_at.min(self.outbox.now());
        }
        let (keys, this) = (&self.outbox.0.keys, (envelope.id.clone(), envelope.payload.clone()));
        if let Some(key) = message.idempotency_key.clone() {
            let scope = message.idempotency_scope.as_ref().unwrap_or(&message.topic).clone();
            let key = Unique::Key { tenant: envelope.tenant.clone(), scope, key };
            let first = keys.take(&mut self.keys, key, this.clone()).await;
            if let Some((first_id, payload)) = first {
                return match message.if_duplicate {
                    Some(IfDuplicate::Error) => Err(Refusal::KeyUsedBefore { first_id }.into()),
                    None if payload != envelope.payload => {
                        Err(Refusal::KeyHasAnotherPayload { first_id }.into())
                    }
                    _ => Ok(Enqueued { id: first_id, duplicate: true }),
                };
            }
        }
        if keys.take(&mut self.keys, Unique::Id(envelope.id.clone()), this).await.is_some() {
            return Err(Refusal::IdGivenBefore { id: envelope.id.clone() }.into());
        }
        self.with_open(|open| open.insert(envelope.clone()))?;
        let id = envelope.id.clone();
        self.written.push((envelope, false));
        Ok(Enqueued { id, duplicate: false })
    }

    async fn add_to_burst(
        &mut self,
        message: &NewMessage,
        debounce: Debounce,
    ) -> Result<String, EnqueueError> {
        let (tenant, topic, key) =
            (message.tenant.clone(), message.topic.clone(), debounce.key.clone());
        let burst = Unique::Burst { tenant, topic, key };
        self.outbox.0.keys.take(&mut self.keys, burst.clone(), Default::default()).await;
        self.database().debounce_statement(message.clone(), debounce.clone())?;
        let mut new = self.database().envelope(message.clone())?;
        new.ordering_key.get_or_insert_with(|| debounce.key.clone());

        let now = self.outbox.now();
        let committed = lock(&self.outbox.0.keys.bursts).get(&burst).cloned();
        let old = self.bursts.get(&burst).or(committed.as_ref()).and_then(|id| self.find(id));
        let old =
            old.filter(|(old, cancelled)| !cancelled && old.available_at > now).map(|it| it.0);
        new.created_at = old.as_ref().map_or(now, |old| old.created_at);
        let [began, now] = [new.created_at, now].map(|at| Time(at.as_microsecond()));
        new.available_at = debounce.due(began, now).timestamp();

        let mut joined = false;
        if let Some(old) = old {
            let mut same = new.clone();
            same.id.clone_from(&old.id);
            let waits =
                self.statuses(&old.id).iter().all(|it| it.state.is_waiting() && !it.past.forced);
            let fits = waits && old.ordering_key == new.ordering_key;
            self.with_open(|open| joined = fits && open.replace(same.clone()))?;
            if joined {
                new = same;
            } else {
                _ = self.amend(&Schema::default(), &old.id, None).await?;
            }
        }
        if !joined {
            self.with_open(|open| open.insert(new.clone()))?;
        }
        let id = new.id.clone();
        self.record(new, false);
        self.bursts.insert(burst, id.clone());
        Ok(id)
    }

    /// A message as this transaction sees it, with whether it is cancelled.
    fn find(&self, id: &str) -> Option<(Envelope, bool)> {
        let own = self.written.iter().find(|(message, _)| message.id == id).cloned();
        own.or_else(|| {
            let mut all = self.outbox.store(MemoryStore::envelopes).into_iter();
            all.find(|(message, _)| message.id == id)
        })
    }

    fn record(&mut self, message: Envelope, cancelled: bool) {
        match self.written.iter_mut().find(|(own, _)| own.id == message.id) {
            Some(own) => *own = (message, cancelled),
            None => self.written.push((message, cancelled)),
        }
    }

    /// A producer with the outbox's clock and limits, which does the checks that the database would.
    fn database(&self) -> Producer {
        let (now, limits) = (self.outbox.now(), lock(&self.outbox.0.settings).limits);
        Producer::new().limits(limits).clock(move || now)
    }

    fn statuses(&self, id: &str) -> Vec<Status> {
        let queues = self.outbox.endpoints();
        self.outbox.store(|store| queues.iter().filter_map(|(q, _)| store.status(q, id)).collect())
    }
}

impl Enqueue for MemoryTransaction {
    async fn write(&mut self, _: &Schema, message: Checked) -> Result<String, EnqueueError> {
        Ok(self.add(message).await?.id)
    }

    async fn write_many(
        &mut self,
        _: &Schema,
        messages: Vec<Checked>,
    ) -> Result<Vec<Enqueued>, EnqueueError> {
        let mut enqueued = Vec::with_capacity(messages.len());
        for (index, message) in messages.into_iter().enumerate() {
            enqueued.push(self.add(message).await.map_err(|error| error.at(index))?);
        }
        Ok(enqueued)
    }

    async fn amend(
        &mut self,
        _: &Schema,
        id: &str,
        due: Option<Due>,
    ) -> Result<Amended, EnqueueError> {
        self.with_open(|_| {})?;
        let Some((mut message, cancelled)) = self.find(id) else { return Ok(Amended::NotFound) };

        let answer = answer(&self.statuses(id), cancelled, due.is_some());
        if answer != Amended::TooLate {
            let due = due.map(|due| due.time(self.outbox.store(MemoryStore::now)));
            self.with_open(|open| match due {
                Some(due) => open.reschedule(id, due),
                None => open.cancel(id),
            })?;
            message.available_at = due.map_or(message.available_at, Time::timestamp);
            self.record(message, due.is_none());
        }
        Ok(answer)
    }

    async fn debounce(
        &mut self,
        _: &Schema,
        message: Checked,
        debounce: Debounce,
    ) -> Result<String, EnqueueError> {
        self.with_open(|_| {})?;
        let added = self.add_to_burst(&message, debounce).await;
        added.inspect_err(|_| self.abort())
    }
}

fn answer(statuses: &[Status], cancelled: bool, reschedules: bool) -> Amended {
    let reachable = statuses.iter().any(|Status { state, past, .. }| {
        (state.is_waiting() || *state == State::InFlight) && !past.replayed
    });
    let untouched = statuses.iter().all(|Status { state, past, .. }| {
        (state.is_waiting() || matches!(state, State::Cancelled | State::Expired))
            && !past.in_doubt
            && !past.replayed
    });
    if cancelled && reschedules || !(statuses.is_empty() || reachable || untouched && cancelled) {
        Amended::TooLate
    } else if !untouched {
        Amended::Requested
    } else if reschedules {
        Amended::Rescheduled
    } else {
        Amended::Cancelled
    }
}

fn aborted() -> EnqueueError {
    const TEXT: &str = "a refusal has aborted the transaction: roll it back, and begin another";
    DriverError::new(TEXT, Some(("25P02".into(), TEXT.into()))).into()
}

impl Drop for MemoryTransaction {
    fn drop(&mut self) {
        self.abort();
    }
}

impl fmt::Debug for MemoryTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryTransaction")
            .field("enqueued", &self.enqueued())
            .finish_non_exhaustive()
    }
}

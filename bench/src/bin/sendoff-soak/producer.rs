//! Producers. No two share a key, so a key's order is the order in which one client wrote it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use fastrand::Rng;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_postgres::{Client, Statement, types::ToSql};
use tokio_util::sync::CancellationToken;

use crate::{
    ledger::Fate,
    message::{Message, Topic},
    traffic::compose,
    world::{DEDUPE, World, is_disconnection, retry_sql},
};

pub(crate) const PRODUCERS: usize = 8;
/// The first producers were written for version 1 of the schema, and run through its upgrade.
pub(crate) const OLD_PRODUCERS: usize = 2;
/// The indexes of the extra producers that faults start.
pub(crate) const LONG_WRITER: usize = PRODUCERS;
pub(crate) const OPERATOR: usize = PRODUCERS + 1;
pub(crate) const CANCELLER: usize = PRODUCERS + 2;
pub(crate) const FLOODER: usize = PRODUCERS + 3;

/// Each transaction records its number in this table, so a producer that loses a commit's reply can
/// look up whether it committed.
pub(crate) const COMMIT_RECORD: &str =
    "create table witness as select generate_series(0, 11) as producer, 0::bigint as transaction";
const OLD_ENQUEUE: &str = "select sendoff.enqueue($1, $2::text, ordering_key => $3, idempotency_key => $4,
    available_at => to_timestamp(0) + $5::bigint * interval '1 microsecond', if_duplicate => 'ignore')";
const ENQUEUE: &str = "select sendoff.enqueue($1, $2::text, ordering_key => $3, idempotency_key => $4,
    available_at => to_timestamp(0) + $5::bigint * interval '1 microsecond', if_duplicate => 'ignore', tenant => $6,
    expires_at => to_timestamp(0) + $7::bigint * interval '1 microsecond')";

/// What a producer knows of the messages that it has committed.
#[derive(Clone, Default)]
struct ProducerState {
    last_of_key: HashMap<usize, usize>,
    /// The number and id of a scheduled message with no key, which may be cancelled.
    to_cancel: Option<(usize, String)>,
    /// An idempotency key to reuse, its message's id, and a time just before its first use.
    to_repeat: Option<(String, String, Instant)>,
    /// The number and id of each message that the operator is to drop.
    to_drop: Vec<(usize, String)>,
}

/// A transaction that is under way.
struct OpenTransaction {
    state: ProducerState,
    /// The numbers of its new messages.
    numbers: Vec<usize>,
    /// The fates that a commit gives its new messages, and any that it cancels.
    fates: Vec<(usize, Fate)>,
}

pub(crate) struct Producer {
    world: Arc<World>,
    index: usize,
    random: Rng,
    transaction: i64,
    state: ProducerState,
    session: Option<(Client, Statement)>,
}

impl Producer {
    pub(crate) fn new(world: Arc<World>, index: usize, random: Rng) -> Self {
        Self {
            world,
            index,
            random,
            transaction: 0,
            state: ProducerState::default(),
            session: None,
        }
    }

    /// Writes `rate` messages a second until told to stop.
    pub(crate) async fn run(mut self, rate: f64, stop: &CancellationToken) -> Result<()> {
        let mut next = Instant::now();
        while !stop.is_cancelled() {
            let messages = self.random.usize(1..=4);
            let late = if self.random.f64() < 0.02 { self.random.u64(20..500) } else { 0 };
            self.transact(messages, Duration::from_millis(late)).await?;
            // After an outage, catch up on at most one second of traffic.
            next = next.max(Instant::now() - Duration::from_secs(1));
            next += Duration::from_secs_f64(messages as f64 / rate);
            stop.run_until_cancelled(sleep_until(next)).await;
        }
        Ok(())
    }

    /// Makes up messages that it committed before the run, for the caller to store.
    pub(crate) fn backlog(&mut self, count: usize) -> Vec<Message> {
        let (mut ledger, last_of_key) = (self.world.ledger(), &mut self.state.last_of_key);
        let next = |_| {
            let message = compose(&mut ledger, self.index, &mut self.random, last_of_key);
            last_of_key.extend(message.key.map(|key| (key, message.number)));
            ledger.settle(message.number, Fate::Committed);
            Message { due: None, ..message }
        };
        (0..count).map(next).collect()
    }

    /// The number and id of each committed message that the operator is to drop.
    pub(crate) fn into_targets(self) -> Vec<(usize, String)> {
        self.state.to_drop
    }

    /// Runs transactions until one commits a scheduled message.
    pub(crate) async fn set_timer(&mut self) -> Result<()> {
        while self.state.to_cancel.is_none() {
            self.transact(1, Duration::ZERO).await?;
        }
        Ok(())
    }

    /// Runs transactions until one cancels that message.
    pub(crate) async fn cancel_timer(&mut self) -> Result<()> {
        while self.state.to_cancel.is_some() {
            self.transact(0, Duration::ZERO).await?;
        }
        Ok(())
    }

    /// Writes some messages, waits, and commits or rolls back. Returns once the outcome is known.
    pub(crate) async fn transact(&mut self, messages: usize, wait: Duration) -> Result<()> {
        let session = match self.session.take() {
            Some(session) => session,
            None => self.reconnect().await?.0,
        };
        self.transaction += 1;
        let mut open =
            OpenTransaction { state: self.state.clone(), numbers: vec![], fates: vec![] };
        let committed = match self.write(&session, &mut open, messages, wait).await {
            Ok(committed) => {
                self.session = Some(session);
                committed
            }
            Err(error) if is_disconnection(&error) => {
                drop(session);
                let (session, last) = self.reconnect().await?;
                self.session = Some(session);
                last == self.transaction
            }
            Err(error) => return Err(error).context("a producer's statement failed"),
        };

        let mut ledger = self.world.ledger();
        if committed {
            self.state = open.state;
            open.fates.into_iter().for_each(|(number, fate)| ledger.settle(number, fate));
        } else {
            open.numbers.into_iter().for_each(|number| ledger.settle(number, Fate::Absent));
        }
        Ok(())
    }

    /// Returns whether it committed.
    async fn write(
        &mut self,
        session @ (client, _): &(Client, Statement),
        open: &mut OpenTransaction,
        messages: usize,
        wait: Duration,
    ) -> Result<bool, tokio_postgres::Error> {
        client.batch_execute("begin").await?;
        if let Some((number, id)) = open.state.to_cancel.take_if(|_| self.random.f64() < 0.1) {
            match client.query_one("select sendoff.cancel($1::text)", &[&id]).await?.get(0) {
                "cancelled" => open.fates.push((number, Fate::Cancelled)),
                "requested" => open.fates.push((number, Fate::Requested)),
                _ => {}
            }
        }
        for _ in 0..messages {
            self.enqueue(session, open).await?;
        }
        if !wait.is_zero() {
            sleep(wait).await;
        }
        let commit = self.random.f64() >= 0.05;
        let (transaction, index) = (self.transaction, self.index);
        let end = if commit { "commit" } else { "rollback" };
        let witness =
            format!("update witness set transaction = {transaction} where producer = {index}");
        client.batch_execute(&witness).await?;
        client.batch_execute(end).await.map(|()| commit)
    }

    async fn enqueue(
        &mut self,
        (client, enqueue): &(Client, Statement),
        OpenTransaction { state, numbers, fates }: &mut OpenTransaction,
    ) -> Result<(), tokio_postgres::Error> {
        let message =
            compose(&mut self.world.ledger(), self.index, &mut self.random, &state.last_of_key);
        let (number, plain) = (
            message.number,
            message.topic == Topic::One && message.key.is_none() && message.due.is_none(),
        );
        numbers.push(number);
        let repeated = state.to_repeat.take_if(|_| plain && self.random.f64() < 0.2);
        let idempotency_key = match &repeated {
            Some((key, ..)) => Some(key.clone()),
            None => (plain && self.random.bool()).then(|| format!("once-{number}")),
        };

        let (key, before) = (message.key, Instant::now());
        let params: [&(dyn ToSql + Sync); _] = [
            &message.topic.name(),
            &message.payload(),
            &message.ordering_key(),
            &idempotency_key,
            &message.due,
            &message.tenant,
            &message.expires,
        ];
        let id: String = client.query_one(enqueue, &params[..enqueue.params().len()]).await?.get(0);

        let duplicate = repeated.as_ref().is_some_and(|(_, first, _)| *first == id);
        fates.push((number, if duplicate { Fate::Absent } else { Fate::Committed }));
        match (repeated, idempotency_key, key) {
            (Some((_, _, given)), ..) if !duplicate && given.elapsed() < DEDUPE => {
                self.world
                    .ledger()
                    .violate(format!("message {number} reused a key, and was added"));
            }
            (None, Some(key), _) => state.to_repeat = Some((key, id, before)),
            (.., Some(key)) => _ = state.last_of_key.insert(key, number),
            _ if message.due.is_some() => state.to_cancel = Some((number, id)),
            _ if matches!(message.topic, Topic::Discarded | Topic::Erased) => {
                state.to_drop.push((number, id))
            }
            _ => {}
        }
        Ok(())
    }

    /// Reconnects, waits for the old transaction to end, and reads the number of the last one that
    /// committed.
    async fn reconnect(&mut self) -> Result<((Client, Statement), i64)> {
        let witness =
            &format!("select transaction from witness where producer = {} for update", self.index);
        let enqueue = if self.index < OLD_PRODUCERS { OLD_ENQUEUE } else { ENQUEUE };
        let (session, last) = retry_sql(&self.world.producers_url, |client| async move {
            let last: i64 = client.query_one(witness, &[]).await?.get(0);
            let enqueue = client.prepare(enqueue).await?;
            Ok(((client, enqueue), last))
        })
        .await?;
        self.transaction = self.transaction.max(last);
        Ok((session, last))
    }
}

//! A lane's attempts whose outcomes come through the store: those of workers that pull, and of
//! receivers that answer later.
//!
//! The lane makes one call at a time, which writes its next offer and reads what has been settled.

use std::{collections::BTreeMap, mem::take, sync::Arc, time::Duration};

use sendoff_core::{
    Delivery, RangeSet, Time,
    lane::{AttemptEnd, Lane},
    store::{
        Exchange, Exchanged, Holder, Offer, OfferId, OfferedMessage, RelayId, Sequence, Settlement,
        Token,
    },
};

use crate::{
    QueueTarget,
    context::{Lost, SessionContext},
    workers::Backoff,
};

/// The most claims in one offer.
const MAX_OFFER: usize = 4096;
/// How often a lane polls, at the least, for what sends no signal: `sendoff.complete`, and the end of
/// another lane's turn.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The same for an ask whose signal was lost.
const SLOW_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A lane that has claims open and has not heard from the store for this long was cut off from it.
const SILENCE: Duration = Duration::from_secs(2);
/// Workers may have been cut off too. So after that or a takeover, no claim expires for the queue's
/// timeout, within these bounds.
const GRACE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(30));

pub(super) struct Offers {
    taker: Taker,
    open: BTreeMap<OfferId, OpenOffer>,
    /// How many claims those and `next` have.
    in_flight: usize,
    /// The offer that the next call writes, with its messages.
    next: Option<(Offer, Vec<Delivery>)>,
    /// The answers of a receiver, which the next call stores.
    answered: Vec<(Token, AttemptEnd)>,
    /// The claims that have ended since the last checkpoint.
    closed: BTreeMap<OfferId, RangeSet>,
    /// The ask that the lane may answer.
    ask: Option<(RelayId, usize)>,
    /// Whether the store has the lane in line for asks.
    in_line: bool,
    cursor: Option<String>,
    serial: i64,
    calling: bool,
    /// The store has something new.
    expected: bool,
    stopped: bool,
    heard_at: Time,
    backoff: Backoff,
    grace: Duration,
    /// No claim expires before this.
    grace_until: Time,
}

/// Who gets the lane's new offers.
#[derive(Clone, Copy, PartialEq)]
enum Taker {
    Workers,
    /// The queue's own receiver, which is sent each message once its claim is durable.
    Receiver,
    /// The lane only waits for the offers of its last owner.
    Nobody,
}

struct OpenOffer {
    /// The message of each open claim, by its place less 1.
    sequences: Vec<Option<Sequence>>,
    left: usize,
    /// No claim of it runs out before this.
    expires: Time,
}

/// What a call has learnt.
pub(super) struct Answer {
    exchanged: Exchanged,
    /// The store did not answer at first.
    was_repeated: bool,
    to_send: Vec<Delivery>,
}

impl Offers {
    /// Goes on with the offers that `lane` has adopted. A lane that has none and makes none gets `None`.
    pub(super) fn new(
        lane: &Lane,
        target: &QueueTarget,
        adopted: Vec<Offer>,
        now: Time,
    ) -> Option<Box<Self>> {
        let taker = match target {
            QueueTarget::Workers(_) => Taker::Workers,
            _ if target.makes_offers() => Taker::Receiver,
            _ if adopted.is_empty() => return None,
            _ => Taker::Nobody,
        };
        let grace = lane.config().policy.timeout.clamp(GRACE.0, GRACE.1);
        let (open, next, answered, closed, ask, cursor, backoff) = Default::default();
        let mut offers = Self {
            taker,
            open,
            in_flight: 0,
            next,
            answered,
            closed,
            ask,
            in_line: false,
            cursor,
            serial: 0,
            calling: false,
            expected: true,
            stopped: false,
            heard_at: now,
            backoff,
            grace,
            grace_until: if adopted.is_empty() { now } else { now + grace },
        };
        for mut offer in adopted {
            offer.messages.retain(|it| lane.in_flight(it.sequence).is_some());
            offers.in_flight += offer.messages.len();
            offers.open(&offer, now);
        }
        Some(offers.into())
    }

    pub(super) fn makes_offers(&self) -> bool {
        self.taker != Taker::Nobody
    }

    /// How many of the lane's attempts are offered, or about to be.
    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// How many messages are worth claiming, as far as workers go.
    pub(super) fn wanted(&self) -> usize {
        match self.taker {
            Taker::Workers => self.ask.map_or(0, |(_, wanted)| wanted),
            _ => usize::MAX,
        }
    }

    /// How many messages may start now. Each call writes one offer, and it must follow its starts closely.
    pub(super) fn room(&self) -> usize {
        if self.calling || self.next.is_some() { 0 } else { self.wanted().min(MAX_OFFER) }
    }

    /// Puts messages that have just started in the next offer, and returns how many.
    pub(super) fn add(&mut self, lane: &Lane, mut batch: Vec<Delivery>, now: Time) -> usize {
        let (id, count, Delivery { timeout, hold, .. }) =
            (fastrand::i64(..), batch.len(), &batch[0]);
        let (relay, timeout, hold) = (self.ask.take().map(|(relay, _)| relay), *timeout, *hold);
        let offered = |(secret, delivery): (i64, &mut Delivery)| {
            let message = lane.in_flight(delivery.sequence).expect("it has just started");
            delivery.claim = Some(Token::new(id, secret));
            let (sequence, position) = (delivery.sequence, message.entry.position);
            OfferedMessage { sequence, position, secret, past: message.past }
        };
        let messages = secrets(count).zip(&mut batch).map(offered).collect();
        self.next = Some((Offer { id, relay, began: now, timeout, hold, messages }, batch));
        self.in_flight += count;
        self.grace = timeout.clamp(GRACE.0, GRACE.1);
        count
    }

    /// Settles a claim as its receiver has answered.
    pub(super) fn settle(&mut self, claim: Token, end: AttemptEnd) {
        self.answered.push((claim, end));
    }

    pub(super) fn expect(&mut self) {
        self.expected = true;
    }

    /// Keeps polling after the clock is set back, and gives workers time to extend after it is set forwards.
    pub(super) fn handle_clock_step(&mut self, now: Time) {
        (self.heard_at, self.grace_until) = (now, now + self.grace);
    }

    /// Leaves the line, and reads the last settlements. The next owner waits for the other claims.
    pub(super) fn stop(&mut self) {
        self.expected |= !std::mem::replace(&mut self.stopped, true);
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.calling && !self.has_news()
    }

    pub(super) fn take_closed(&mut self) -> BTreeMap<OfferId, RangeSet> {
        take(&mut self.closed)
    }

    /// When the next call is due. It may be in the past.
    pub(super) fn next_call(&self, lane: &Lane, misses_signals: bool, now: Time) -> Option<Time> {
        if self.calling {
            return None;
        } else if self.has_news() || self.ready(lane, now).is_some_and(|it| it != self.in_line) {
            return Some(now);
        }
        let waits = self.taker == Taker::Workers && self.ask.is_none() && lane.wants_slot(now);
        let slowest = match lane.config().share.1 {
            _ if self.open.is_empty() && !waits => return None,
            1 if self.open.is_empty() => SLOW_POLL_INTERVAL,
            _ => POLL_INTERVAL,
        };
        Some(self.heard_at.min(now) + self.backoff.wait(misses_signals, slowest))
    }

    pub(super) fn call(
        &mut self,
        lane: &Lane,
        context: Arc<SessionContext>,
        now: Time,
    ) -> impl Future<Output = Result<Answer, Lost>> + use<> {
        self.backoff.count(self.has_news());
        self.allow_for_silence(now);
        let is_due = |it: &OpenOffer| it.expires.max(self.grace_until) <= now;
        let expire = self.open.iter().filter(|(_, it)| is_due(it)).map(|(&id, _)| id).collect();
        let (offer, deliveries) = self.next.take().unzip();
        offer.iter().for_each(|offer| self.open(offer, now + offer.timeout));
        let ready = self.ready(lane, now);
        (self.calling, self.expected, self.in_line) = (true, false, ready == Some(true));
        self.serial += 1;
        let exchange =
            Exchange { ready, offer, serial: self.serial, expire, cursor: self.cursor.take() };
        let (lease, queue) = (lane.config().lease, lane.config().queue.clone());
        let answered = take(&mut self.answered);

        async move {
            let SessionContext { store, workers, .. } = &*context;
            if !answered.is_empty() {
                let holder = Holder { relay: Some(context.relay), queues: None };
                context.retry("record outcomes", || store.settle(holder, &answered)).await?;
            }
            let (mut to_send, taker) = (deliveries.unwrap_or_default(), exchange.offer.as_ref());
            let taker = taker.and_then(|offer| Some((offer.relay?, offer.id)));
            let is_local = taker.is_some_and(|(relay, _)| relay == context.relay);
            match taker {
                Some((_, id)) if is_local => workers.keep(&queue, id, take(&mut to_send)),
                Some(_) => to_send.clear(),
                None => {}
            }
            // Workers may not have reached the store either, so a repeat expires nothing.
            let mut tries = 0;
            let call = || {
                tries += 1;
                let repeat =
                    (tries > 1).then(|| Exchange { expire: Vec::new(), ..exchange.clone() });
                let exchange = &exchange;
                async move { store.exchange(lease, repeat.as_ref().unwrap_or(exchange)).await }
            };
            let exchanged = context.retry("exchange claims with workers", call).await?;
            if is_local {
                workers.wake(&queue);
            }
            exchanged.next_lane.into_iter().for_each(|lane| context.wake_exchange(lane));
            Ok(Answer { exchanged, was_repeated: tries > 1, to_send })
        }
    }

    /// Returns the attempts that have ended, and the messages that may now be sent to the receiver.
    pub(super) fn handle(
        &mut self,
        Answer { exchanged, was_repeated, to_send }: Answer,
        now: Time,
    ) -> (Vec<(Sequence, AttemptEnd)>, Vec<Delivery>) {
        let Exchanged { ask, settlements, cursor, expiries, .. } = exchanged;
        self.allow_for_silence(now);
        if was_repeated {
            self.grace_until = now + self.grace;
        }
        (self.calling, self.heard_at, self.ask, self.cursor) = (false, now, ask, Some(cursor));
        for (id, expires) in expiries {
            self.open.entry(id).and_modify(|offer| offer.expires = expires);
        }

        let mut ended = Vec::new();
        for Settlement { offer: id, places, end } in settlements {
            let Some(offer) = self.open.get_mut(&id) else { continue };
            let (closed, before) = (self.closed.entry(id).or_default(), ended.len());
            let open = |place: i64| offer.sequences.get_mut(place as usize - 1)?.take();
            ended.extend(places.iter().filter_map(open).map(|sequence| (sequence, end.clone())));
            closed.extend(places.ranges().iter().cloned());
            offer.left -= ended.len() - before;
            if offer.left == 0 {
                self.open.remove(&id);
            }
        }
        self.in_flight -= ended.len();
        if !ended.is_empty() {
            self.backoff = Backoff::default();
        }
        (ended, to_send)
    }

    fn open(&mut self, offer: &Offer, expires: Time) {
        let place =
            |message: &OfferedMessage| Token::new(offer.id, message.secret).place() as usize;
        let Some(last) = offer.messages.last() else { return };
        let mut sequences = vec![None; place(last)];
        offer.messages.iter().for_each(|it| sequences[place(it) - 1] = Some(it.sequence));
        self.open.insert(offer.id, OpenOffer { sequences, left: offer.messages.len(), expires });
    }

    fn has_news(&self) -> bool {
        self.expected || self.next.is_some() || !self.answered.is_empty()
    }

    /// Whether the lane wants a turn at its queue's asks. The only lane keeps its turn while it is idle,
    /// which saves a new message a call.
    fn ready(&self, lane: &Lane, now: Time) -> Option<bool> {
        let wants_turn = || !self.stopped && (lane.config().share.1 == 1 || lane.wants_slot(now));
        (self.taker == Taker::Workers).then(wants_turn)
    }

    fn allow_for_silence(&mut self, now: Time) {
        if self.open.is_empty() {
            self.heard_at = now;
        } else if now.since(self.heard_at) > SILENCE {
            self.grace_until = now + self.grace;
        }
    }
}

/// The [secret](OfferedMessage::secret) of each of an offer's claims. They come from the operating system,
/// since a worker could work out the next numbers of a seeded generator from its own tokens. Nothing
/// else depends on their values, so a simulation still repeats.
fn secrets(count: usize) -> impl Iterator<Item = i64> {
    let mut random = vec![[0; 8]; count];
    getrandom::fill(random.as_flattened_mut()).expect("the operating system has random numbers");
    random.into_iter().zip(1..).map(|(bytes, place)| i64::from_ne_bytes(bytes) << 16 | place)
}

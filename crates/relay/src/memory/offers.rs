//! The claims that workers hold: asks, offers and settlements.

use std::{collections::BTreeMap, time::Duration};

use sendoff_core::{RangeSet, Time, store::*};

use super::Database;

#[derive(Clone, Default)]
pub(super) struct Offers {
    offers: BTreeMap<OfferId, StoredOffer>,
    /// By queue.
    asks: BTreeMap<String, Asks>,
    /// Each lane's token, and the serial of its last offer.
    last_offers: BTreeMap<LaneId, (i64, i64)>,
}

#[derive(Clone)]
struct StoredOffer {
    offer: Offer,
    number: i64,
    queue: String,
    lane: LaneId,
    /// The expiry of each open claim, by its place.
    open: BTreeMap<i64, Time>,
    unrecorded: RangeSet,
    /// Each with its number.
    settlements: Vec<(i64, Settlement)>,
}

#[derive(Clone, Default)]
struct Asks {
    relays: Vec<(RelayId, usize)>,
    lanes: Vec<LaneId>,
    /// When the first lane's turn began.
    since: Time,
}

impl StoredOffer {
    fn only(&self, keeps: impl Fn(i64) -> bool) -> Offer {
        let places = (1..).zip(&self.offer.messages);
        let messages = places.filter(|&(place, _)| keeps(place)).map(|(_, &it)| it).collect();
        Offer { messages, ..self.offer }
    }

    fn end(&mut self, place: i64, end: AttemptEnd, number: i64) {
        self.open.remove(&place);
        let places = [place].into_iter().collect();
        self.settlements.push((number, Settlement { offer: self.offer.id, places, end }));
    }
}

impl Offers {
    pub(super) fn unrecorded(&self, lane: LaneId) -> Vec<Offer> {
        let own = self.offers.values().filter(|it| it.lane == lane);
        own.map(|it| it.only(|place| it.unrecorded.contains(place))).collect()
    }

    pub(super) fn close(&mut self, id: OfferId, places: &RangeSet) {
        let Some(stored) = self.offers.get_mut(&id) else { return };
        stored.unrecorded.subtract(places.ranges());
        if stored.unrecorded.is_empty() {
            self.offers.remove(&id);
        }
    }

    /// The offer in which `token` is an open claim that its holder may change.
    fn held(&mut self, by: Holder<'_>, token: Token) -> Option<&mut StoredOffer> {
        self.offers.get_mut(&token.offer()).filter(|it| {
            it.open.contains_key(&token.place())
                && it.offer.messages[token.place() as usize - 1].secret == token.secret()
                && by.queues.is_none_or(|queues| queues.contains(&it.queue))
        })
    }
}

impl Database {
    pub(super) fn exchange(&mut self, lease: Lease, exchange: &Exchange) -> Result<Exchanged> {
        let Exchange { ready, offer, serial, expire, cursor } = exchange;
        let (owner, lane) = (self.check_token(lease)?, lease.lane);
        if offer.is_some() || !expire.is_empty() {
            self.fence(lease)?;
        }
        let (queue, number, now) = (self.lanes[&lane].queue.clone(), self.serial(), self.now);
        let mut asks = self.offers.asks.remove(&queue).unwrap_or_default();
        let first = asks.lanes.first().copied();

        let last = self.offers.last_offers.get(&lane);
        let is_repeat = last.is_some_and(|&(token, last)| token == lease.token && last >= *serial);
        if let Some(offer) = offer.clone().filter(|_| !is_repeat) {
            self.offers.last_offers.insert(lane, (lease.token, *serial));
            let count = offer.messages.len() as i64;
            let mut taken = count;
            if let Some(relay) = offer.relay {
                let ask = asks.relays.extract_if(.., |ask| ask.0 == relay).next();
                taken = count.min(ask.map_or(0, |(_, wanted)| wanted as i64));
                asks.lanes.retain(|&other| other != lane);
                if relay != owner {
                    self.signal(Signal::Offered(relay, queue.clone()));
                }
            }
            let open = (1..=count).map(|place| (place, now + offer.timeout)).collect();
            let (unrecorded, queue, settlements) =
                ((1..=count).collect(), queue.clone(), Vec::new());
            let mut stored =
                StoredOffer { offer, number, queue, lane, open, unrecorded, settlements };
            (taken + 1..=count).for_each(|place| stored.end(place, AttemptEnd::Released, number));
            self.offers.offers.insert(stored.offer.id, stored);
        }

        let mut answer = Exchanged { cursor: number.to_string(), ..Exchanged::default() };
        if let Some(ready) = *ready {
            asks.relays.retain(|(relay, _)| self.relays.get(relay).is_some_and(|it| !it.void));
            asks.lanes.retain(|&other| ready || other != lane);
            asks.lanes.extend((ready && !asks.lanes.contains(&lane)).then_some(lane));
            let is_late = !asks.relays.is_empty() && now.since(asks.since) > Exchange::TURN;
            if is_late && first.is_some_and(|it| it != lane && asks.lanes.first() == Some(&it)) {
                asks.lanes.remove(0);
            }
            let (turn, ask) = (asks.lanes.first().copied(), asks.relays.first().copied());
            answer.ask = ask.filter(|_| turn == Some(lane));
            answer.next_lane = turn.filter(|&it| it != lane && turn != first && ask.is_some());
            answer.next_lane.into_iter().for_each(|next| self.wake_lane(next, Some(owner)));
        }
        if asks.lanes.first().copied() != first {
            asks.since = now;
        }
        self.offers.asks.insert(queue, asks);

        for id in expire {
            let Some(stored) = self.offers.offers.get_mut(id) else { continue };
            let late = stored.open.iter().filter(|&(_, &expiry)| expiry <= now).map(|(&it, _)| it);
            Vec::from_iter(late)
                .into_iter()
                .for_each(|it| stored.end(it, AttemptEnd::TimedOut, number));
            answer.expiries.extend(stored.open.values().min().map(|&next| (*id, next)));
        }
        let after = cursor.as_ref().map_or(0, |cursor| cursor.parse().expect("it gave the cursor"));
        let own = self.offers.offers.values().filter(|it| it.lane == lane);
        let unread = own.flat_map(|it| &it.settlements).filter(|(number, _)| *number > after);
        answer.settlements = unread.map(|(_, settlement)| settlement.clone()).collect();
        Ok(answer)
    }

    pub(super) fn ask(&mut self, Ask { relay, queue, wanted, cursor }: Ask<'_>) -> Asked {
        let mut asked = Asked { cursor, ..Asked::default() };
        let own = |it: &&StoredOffer| it.offer.relay == Some(relay) && it.queue == queue;
        for stored in self.offers.offers.values().filter(own).filter(|it| it.number > cursor) {
            asked.cursor = asked.cursor.max(stored.number);
            asked.offers.push(stored.only(|place| stored.open.contains_key(&place)));
        }
        if !asked.offers.is_empty() {
            return asked;
        }
        let asks = self.offers.asks.entry(queue.into()).or_default();
        let before = asks.relays.clone();
        match asks.relays.iter_mut().find(|ask| ask.0 == relay) {
            Some(ask) => ask.1 = wanted,
            None => asks.relays.push((relay, wanted)),
        }
        asks.relays.retain(|&(_, wanted)| wanted > 0);
        if before.is_empty() {
            asks.since = self.now;
        }
        asked.lane = asks.lanes.first().copied().filter(|_| asks.relays != before);
        asked.lane.into_iter().for_each(|lane| self.wake_lane(lane, Some(relay)));
        asked
    }

    pub(super) fn extend(
        &mut self,
        by: Holder<'_>,
        tokens: &[Token],
        time: Option<Duration>,
    ) -> Vec<Token> {
        let extend = |&token: &Token| {
            let stored = self.offers.held(by, token)?;
            let expiry = stored.open.get_mut(&token.place())?;
            *expiry = (*expiry).max(self.now + time.unwrap_or(stored.offer.timeout));
            Some(token)
        };
        tokens.iter().filter_map(extend).collect()
    }

    pub(super) fn settle(&mut self, by: Holder<'_>, claims: &[(Token, AttemptEnd)]) -> Settled {
        let (number, mut settled) = (self.serial(), Settled::default());
        for (token, end) in claims {
            let Some(stored) = self.offers.held(by, *token) else { continue };
            stored.end(token.place(), end.clone(), number);
            settled.recorded.push(*token);
            settled.lanes.extend((!settled.lanes.contains(&stored.lane)).then_some(stored.lane));
        }
        settled.lanes.iter().for_each(|&lane| self.wake_lane(lane, by.relay));
        settled
    }

    fn wake_lane(&self, lane: LaneId, caller: Option<RelayId>) {
        if self.owners.get(&lane).is_some_and(|&(owner, _)| Some(owner) != caller) {
            self.signal(Signal::Exchange(lane));
        }
    }
}

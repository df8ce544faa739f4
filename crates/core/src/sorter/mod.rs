//! The sorter: finds what has committed, and routes it to lanes.

mod adoption;
mod catch_up;
mod fan_out;
mod gaps;
mod router;

use adoption::Adoption;
use gaps::Gaps;
use router::{Routed, Router};

use crate::{
    Bounds, RangeSet,
    store::{
        Backfill, BackfillPage, BackfillProgress, Lease, Position, Revision, Round, Route, Routes,
        Scan, Scanned, ScannedMessage, Sequence, SorterStart,
    },
};

/// Rounds close at least this many ranges between two that record all open positions.
const MIN_CLOSED: usize = 16;

/// The sorter's state machine. Its owner makes each read that it asks for, hands it the answer,
/// and commits each round before asking again.
#[derive(Debug)]
pub struct Sorter {
    lease: Lease,
    bounds: Bounds,
    /// The most messages that the next scan takes. A wide fan-out lowers it.
    limit: usize,
    revision: Revision,
    next_sequence: Sequence,
    routing: i64,
    gaps: Gaps,
    router: Router,
    adoption: Adoption,
    /// How many ranges rounds have closed since one recorded all open positions, if one has.
    written: Option<usize>,
    random: fastrand::Rng,
}

/// What a scan of the log leads to.
#[derive(Debug)]
pub enum Sorted {
    /// A round to commit.
    Round(Box<Round>),
    /// There is more to read: scan again at once.
    Again,
    /// Nothing new has committed.
    Nothing,
    /// The routing has changed, or the position counter is behind the log: start again from the store.
    Stale,
}

impl Sorter {
    /// Goes on from where the last sorter stopped.
    pub fn new(lease: Lease, start: SorterStart, bounds: Bounds, seed: u64) -> Self {
        let SorterStart { revision, open, next_sequence, routing } = start;
        let mut sorter = Self {
            lease,
            bounds,
            limit: bounds.round,
            revision,
            next_sequence,
            routing: 0,
            gaps: Gaps::new(open),
            router: Router::default(),
            adoption: Adoption::default(),
            written: None,
            random: fastrand::Rng::with_seed(seed),
        };
        sorter.add_routes(routing);
        sorter
    }

    /// The routing version that it knows.
    pub fn routing(&self) -> i64 {
        self.routing
    }

    /// Takes in the queues that have been created since [`routing`](Self::routing).
    pub fn add_routes(&mut self, Routes { version, routes, unrouted }: Routes) {
        self.routing = version;
        routes.into_iter().for_each(|route| self.router.add(route));
        self.adoption.add(unrouted);
    }

    /// The next read of the log.
    pub fn scan(&self) -> Scan {
        Scan { route_amendments: Some(self.lease), ..self.gaps.scan(self.bounds, self.limit) }
    }

    /// The webhooks queues that take some of a scan's messages, each with the tenants of those. Their
    /// endpoints must be read after the scan, so that none is missed that is older than a message.
    pub fn wanted_endpoints<'a>(&mut self, scanned: &'a Scanned) -> Vec<(String, Vec<&'a str>)> {
        self.router.wanted_endpoints(scanned)
    }

    /// Takes in the answer to [`scan`](Self::scan).
    pub fn handle_scan(&mut self, scan: &Scan, scanned: &Scanned) -> Sorted {
        if scanned.routing > self.routing || scanned.drawn + 1 < self.gaps.tail() {
            return Sorted::Stale;
        }
        let routed = self.router.route(scanned);
        let fitting = routed.fitting(self.bounds.entries).max(1);
        if fitting < scanned.messages.len() {
            self.limit = fitting;
            return Sorted::Again;
        }
        if self.limit < self.bounds.round && routed.fitting(self.bounds.entries / 2) == self.limit {
            self.limit = self.bounds.round.min(self.limit * 2);
        }
        let Some(closed) = self.gaps.observe(scan, scanned) else { return Sorted::Again };
        if closed.is_empty() {
            let reached_tail = scan.ranges.last().is_some_and(|range| range.end == i64::MAX);
            return if reached_tail { Sorted::Nothing } else { Sorted::Again };
        }
        let deferred = self.adoption.defer(&mut self.router.routes, self.revision.number);
        let mut round = self.round(&routed, closed, |route, _| route.catch_up.is_none());
        round.deferred = deferred;
        round.sorted = scanned.messages.len();
        round.unrouted = routed.unrouted();
        Sorted::Round(Box::new(round))
    }

    /// Whether every position up to `drawn` is sorted or proved empty. If not, a producer that
    /// drew one before wake-ups were requested may commit without waking the sorter.
    pub fn is_settled(&self, drawn: Position) -> bool {
        !self.gaps.any_through(drawn)
    }

    /// The backfill that a queue is waiting for, and how many to read at once.
    pub fn backfill(&self) -> Option<(Backfill, usize)> {
        if let Some(unrouted) = self.adoption.wanted(&self.router.routes) {
            return Some((unrouted, self.bounds.round));
        }
        self.router.routes.iter().find_map(|route| {
            let catch_up = route.catch_up.as_ref()?;
            let start = catch_up.through + 1;
            let rounds =
                start..catch_up.boundaries().filter(|&end| end > start).min().unwrap_or(i64::MAX);
            Some((Backfill::History { queue: route.queue.clone(), rounds }, self.bounds.round))
        })
    }

    /// Takes in a page of [`backfill`](Self::backfill) messages, with the scan of its positions.
    pub fn handle_backfill(
        &mut self,
        of: Backfill,
        page: &BackfillPage,
        scanned: &Scanned,
    ) -> Round {
        let (mut through, mut done) = (page.through, page.last);
        let routed = self.router.route(scanned);
        let mut round = self.round(&routed, RangeSet::default(), |route, message| {
            let (catch_up, topic) = (route.catch_up.as_ref(), &scanned.topics[message.topic]);
            let covers = |round| catch_up.is_some_and(|it| it.covers(route, topic, message, round));
            match &of {
                // A queue must not get a message now that its catch-up will give it later.
                Backfill::Unrouted { .. } => !covers(page.through),
                Backfill::History { queue, rounds } => {
                    *queue == route.queue && covers(rounds.start)
                }
            }
        });
        match &of {
            Backfill::Unrouted { rounds, .. } => done = self.adoption.advance(page, rounds.end),
            Backfill::History { queue, rounds } => {
                if done && rounds.end != i64::MAX {
                    (through, done) = (rounds.end - 1, false);
                }
                for route in self.router.routes.iter_mut().filter(|route| route.queue == *queue) {
                    route.catch_up.take_if(|_| done);
                    route.catch_up.iter_mut().for_each(|it| it.through = through);
                }
            }
        }
        round.backfill = Some(BackfillProgress { of, through, done });
        round
    }

    fn round(
        &mut self,
        routed: &Routed,
        closed: RangeSet,
        want: impl Fn(&Route, &ScannedMessage) -> bool,
    ) -> Round {
        let scanned = routed.scanned;
        // Counting from the clock keeps sequences rising after a restore from backup.
        let first = self.next_sequence.max(scanned.now.0);
        let batches = routed.batches(&self.router.routes, first, want);
        // A webhooks queue can have more entries than there are messages.
        let ends = batches.iter().filter_map(|batch| Some(batch.entries.last()?.sequence + 1));
        self.next_sequence = ends.fold(first + scanned.messages.len() as i64, Sequence::max);
        let previous = self.revision;
        self.revision = previous.next(&mut self.random);

        // A round records all open positions only once as many ranges have closed, to bound the cost.
        let written = self.written.map(|written| written + closed.ranges().len() + 1);
        let whole = written
            .is_none_or(|written| written >= self.gaps.open().ranges().len().max(MIN_CLOSED));
        self.written = if whole { Some(0) } else { written };

        Round {
            lease: self.lease,
            previous,
            revision: self.revision,
            routing: self.routing,
            next_sequence: self.next_sequence,
            sorted: 0,
            closed,
            open: whole.then(|| self.gaps.open().clone()),
            batches,
            expiring: scanned.expiring.clone(),
            unrouted: Vec::new(),
            deferred: Vec::new(),
            backfill: None,
        }
    }
}

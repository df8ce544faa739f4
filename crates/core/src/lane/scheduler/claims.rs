//! Gathers the claims of one checkpoint.

use std::{collections::VecDeque, time::Duration};

use super::{Scheduler, flows::Flows, heads::Pick, outage::Probe};
use crate::{
    Time,
    lane::backlog::{
        Backlog,
        flow_table::FlowId,
        window::{self, Head, HeadKind},
    },
    store::{Position, Sequence},
};

/// A key is claimed as far ahead as it gets in this time. So a slower one is claimed one message at a time.
const KEY_HORIZON: Duration = Duration::from_millis(50);

/// What the rest of the relay leaves for a lane to claim.
#[derive(Clone, Copy, Debug)]
pub struct ClaimBudget {
    /// How many more messages, under a shared limit or for a caller who pulls them.
    pub claims: usize,
    /// The lane may claim only heads, so that each outcome is durable before its key's next message starts.
    pub heads_only: bool,
    /// How many bytes, counting those that the lane has claimed already.
    pub bytes: usize,
    /// The concurrency of a shared limit.
    pub slots: usize,
    /// The lane may claim a suspect. A relay runs only one at a time.
    pub suspect: bool,
    /// When the shared limit's token bucket is full, which is saved for the next owner.
    pub shared_full_at: Time,
}

impl Scheduler {
    /// Whether the lane is running short of claims.
    pub(in crate::lane) fn is_short(&self, backlog: &Backlog, now: Time) -> bool {
        backlog.window.counts().unstarted <= self.room(backlog, now) / 2
            || self.claimed_heads(backlog) < self.queue_gate.available(now)
    }

    /// How many messages are worth having claimed.
    fn room(&self, Backlog { config, .. }: &Backlog, now: Time) -> usize {
        self.queue_gate.room(config, now).min(config.bounds.claims * 4)
    }

    /// Chooses the next checkpoint's claims. Unless the lane `commits` anyway, it claims only when
    /// it is running short.
    pub(in crate::lane) fn claim(
        &mut self,
        backlog: &mut Backlog,
        budget: ClaimBudget,
        commits: bool,
        now: Time,
    ) -> Vec<(Position, Sequence)> {
        let (Backlog { config, window, .. }, claimed) = (&*backlog, self.claimed_heads(backlog));
        let (bounds, counts) = (config.bounds, window.counts());
        let heads_only = config.holds() || budget.heads_only;
        self.flows.slots = config.concurrency().min(budget.slots);
        self.limit_doubted(now);
        let room = self.room(backlog, now);
        if self.stopped || config.paused || window.len() == 0 {
            self.wanted_bytes = 0;
            return Vec::new();
        } else if !(commits || self.is_short(backlog, now)) {
            return Vec::new();
        }
        let most = budget.claims.min(bounds.claims);
        let left = (bounds.claims * 4).saturating_sub(counts.unstarted_heads);
        let most_heads = most.min(room.saturating_sub(claimed)).min(left);
        let suspect = budget.suspect && counts.claimed_suspects == 0 && most_heads > 0;

        let (flows, shared) = (&mut self.flows, now < self.shared_until);
        let (list, bytes) = (Vec::new(), budget.bytes);
        let mut claims = Claims { backlog, flows, list, bytes, wanted_bytes: 0, shared, now };
        if suspect {
            claims.add_suspect(&mut self.suspects);
        }
        let free = claims.flows.slots.saturating_sub(claims.backlog.window.counts().started);
        claims.add_heads(most_heads, self.queue_gate.probe(), |flows, id, backlog| match shared {
            true => room.saturating_sub(free) + flows.usable_slots(id, backlog),
            false => room,
        });
        // Looking behind the heads takes a pass over every key, so it is skipped if heads are plenty.
        let counts = claims.backlog.window.counts();
        if !heads_only && claims.list.len() < most_heads && counts.unstarted_heads < bounds.claims {
            let most = (most - claims.list.len()).min(room.saturating_sub(counts.unstarted));
            claims.add_behind_heads(most);
        }
        self.wanted_bytes = claims.wanted_bytes;
        claims.list
    }
}

struct Claims<'a> {
    backlog: &'a mut Backlog,
    flows: &'a mut Flows,
    list: Vec<(Position, Sequence)>,
    /// The most bytes that the relay lets the lane have claimed.
    bytes: usize,
    /// The size of a message that would have passed that.
    wanted_bytes: usize,
    /// Several flows have had work lately, so the last of the bytes are kept for those that have few.
    shared: bool,
    now: Time,
}

impl Claims<'_> {
    /// Claims the first suspect whose flow has room for it.
    fn add_suspect(&mut self, suspects: &mut VecDeque<Head>) {
        let window = &self.backlog.window;
        suspects.retain(|it| window.get(it.sequence).is_some_and(|it| it.head && !it.is_claimed()));
        let has_room = |head: &Head| {
            let id = window[head.sequence].flow;
            self.flows[id].room(self.backlog, self.now) > window.flows[id].counts.unstarted_heads
        };
        let Some(index) = suspects.iter().position(has_room) else { return };
        if self.add(suspects[index].sequence, self.backlog.config.bounds.lane_bytes) {
            suspects.remove(index);
        }
    }

    /// Claims heads flow by flow, until there are `most` claims in all. `room_for` says how many
    /// claimed heads a flow may have.
    fn add_heads(
        &mut self,
        most: usize,
        probe: Option<Probe>,
        room_for: impl Fn(&Flows, FlowId, &Backlog) -> usize,
    ) {
        let lane_bytes = self.backlog.config.bounds.lane_bytes;
        let bytes = self.bytes.min(lane_bytes);
        while self.list.len() < most
            && let Some(id) = self.flows.next_to_claim(probe, self.backlog, self.now)
        {
            let window = &self.backlog.window;
            let counts = &window.flows[id].counts;
            let has_room = counts.unstarted_heads < room_for(self.flows, id, self.backlog);
            let pick = has_room.then(|| self.flows.pick(id, self.backlog, self.now)).flatten();
            let Some(pick) = pick else {
                self.pass_over(id);
                continue;
            };
            let flow = &mut self.flows[id];
            let (kind, index) = flow.heads.locate(pick, window);
            let sequence = flow.heads.list(kind).get(index).expect("it was picked");
            let item = window.get(sequence).filter(|it| it.head && !it.is_claimed());
            if let Some(size) = item.map(|item| item.message.entry.size as usize) {
                let has_many = counts.claimed_bytes > 0 && counts.claimed_bytes + size > bytes / 64;
                if self.shared && has_many && window.counts().claimed_bytes + size > bytes / 8 * 7 {
                    self.pass_over(id);
                    continue;
                } else if !self.add(sequence, lane_bytes) {
                    return;
                }
            }
            let flow = &mut self.flows[id];
            flow.heads.remove(kind, index);
            self.backlog.window.flows.mark_changed(id);
            if let (Pick::Oldest(HeadKind::Fresh | HeadKind::Parked), Some(gate)) =
                (pick, &mut flow.gate)
            {
                gate.timeouts.oldest = Some(sequence);
            }
            if flow.heads.unclaimed() == 0 {
                self.flows.end_claim_turn(id);
            }
            self.flows.count_claim(id, self.backlog);
        }
    }

    /// Claims further along each key that is moving quickly, an equal number for each.
    fn add_behind_heads(&mut self, most: usize) {
        if most == 0 {
            return;
        }
        let window = &self.backlog.window;
        let queues = window.key_queues().filter_map(|(_, queue)| {
            let has_more = (1..queue.sequences.len()).contains(&queue.claimed);
            let head = has_more.then(|| &window[queue.sequences[0]])?;
            let took = match head.stage {
                window::Stage::Started { at, .. } => queue.took.max(self.now.since(at)),
                _ => queue.took,
            };
            let reach = 1 + (KEY_HORIZON.as_micros() / took.as_micros().max(1)) as usize;
            let more = reach.saturating_sub(queue.claimed);
            (more > 0 && !head.is_suspect()).then_some((queue, more, head.is_fresh(), head.flow))
        });
        let queues: Vec<_> = queues.collect();
        let each = most.div_ceil(queues.len().max(1));
        // Claims stop at a suspect. Suspects are parked, so a key with a fresh head has none.
        let sequences = queues.iter().flat_map(|&(queue, more, fresh, flow)| {
            let unclaimed = queue.sequences.range(queue.claimed..).take(each.min(more));
            let sound = unclaimed.take_while(move |&&at| fresh || !window[at].is_suspect());
            sound.map(move |&sequence| (sequence, flow))
        });
        let mut sequences: Vec<_> = sequences.collect();
        sequences.sort_unstable();
        // Half the bytes are left for heads, so that busy keys cannot keep a new key waiting.
        let (lane_bytes, wanted) = (self.backlog.config.bounds.lane_bytes / 2, self.wanted_bytes);
        self.bytes /= 2;
        for (sequence, id) in sequences.into_iter().take(most) {
            let unstarted = self.backlog.window.flows[id].counts.unstarted;
            if unstarted < self.flows[id].room(self.backlog, self.now)
                && !self.add(sequence, lane_bytes)
            {
                break;
            }
        }
        self.wanted_bytes = wanted;
    }

    /// Ends a flow's turn. It gets another once these claims have been gathered.
    fn pass_over(&mut self, id: FlowId) {
        self.flows.end_claim_turn(id);
        self.backlog.window.flows.mark_changed(id);
    }

    /// Claims a message, unless the lane has more than `lane_bytes` or the relay has no room for it.
    fn add(&mut self, sequence: Sequence, lane_bytes: usize) -> bool {
        let window = &self.backlog.window;
        let (claimed, size) = (window.counts().claimed_bytes, window[sequence].message.entry.size);
        if claimed > lane_bytes {
            return false;
        } else if claimed + size as usize > self.bytes {
            self.wanted_bytes = size as usize;
            return false;
        }
        self.list.extend(self.backlog.claim(sequence, self.now));
        true
    }
}

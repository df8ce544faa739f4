//! Takes messages out of the window when one flow's would keep the lane from reading another's.
//!
//! Spilling costs writes, so it happens only while something else is waiting to be read.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Pace;
use crate::{
    Time,
    lane::{
        backlog::{Backlog, flow_table::FlowId},
        intake::{
            Intake, Search,
            refills::{self, Parked},
        },
        scheduler::Scheduler,
    },
    store::Sequence,
};

/// While the slots are all in use, a flow may have this many messages, however many flows there are.
/// Fewer would be spilled to chunks that are too small to be worth writing.
const MIN_FLOOD: usize = 16;
/// Where there are very many flows, one that must wait this long keeps nothing in the window.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// How many fresh and parked messages a flow keeps in the window.
#[derive(Clone, Copy, Default)]
struct Kept {
    fresh: Option<usize>,
    parked: Option<usize>,
}

pub(super) fn check(
    backlog: &mut Backlog,
    scheduler: &mut Scheduler,
    intake: &mut Intake,
    &Pace { is_slow, is_very_slow, .. }: &Pace,
    has_idle_slots: bool,
    now: Time,
) {
    let (flows, has_tenants) = (&backlog.window.flows, backlog.window.flows.has_tenants);
    let (max_fresh, max_parked) = (intake.max_fresh(backlog), intake.max_parked(backlog));
    // A quick lane gives way only to a flow that is known to be waiting, and only for a large flood.
    let kept = |count: usize, room: usize| {
        let least = if has_idle_slots { 1 } else { MIN_FLOOD.min(room / 8) };
        let share = refills::share(room, backlog);
        (count > (2 * share).max(if is_slow { least } else { room / 8 })).then_some(share)
    };
    let is_flooded = || flows.ids().any(|id| kept(flows[id].counts.fresh, max_fresh).is_some());
    let found = intake.has_waiting_flow(backlog);
    // Spilling before any flow waits spares that flow the delay. But many small floods make many small
    // chunks, which would slow a lane that is busy.
    let has_large_flood = || flows.ids().any(|id| flows[id].counts.fresh > max_fresh / 8);
    let is_cheap = || has_idle_slots || is_very_slow || has_large_flood();
    let spills = intake.waits_for_room(backlog) && (found || is_slow && has_tenants && is_cheap());
    if !spills && (is_slow || has_tenants) && intake.waits_for_room(backlog) && is_flooded() {
        intake.look_ahead(Search::Flow, backlog);
    }
    if !has_tenants && !spills {
        return;
    }

    let lists =
        is_slow && intake.parked_wait_for_room(backlog, now) && intake.refills.can_list(backlog);
    let is_crowded = (spills || lists) && flows.len() > max_parked / 4;
    let mut trimmed = FxHashMap::default();
    for id in flows.ids().filter(|&id| flows[id].len > 0) {
        let (load, next_start) = (&flows[id], scheduler.next_start(id, now));
        let sleeps = next_start == Time(i64::MAX) || is_crowded && next_start > now + LONG_WAIT;
        let kept = match sleeps {
            true => Kept { fresh: Some(0), parked: Some(0) },
            false => Kept {
                fresh: kept(load.counts.fresh, max_fresh).filter(|_| spills),
                parked: kept(load.parked(), max_parked).filter(|_| lists),
            },
        };
        if kept.fresh.or(kept.parked).is_some() && load.len > load.counts.started {
            trimmed.insert(id, (kept, sleeps.then_some(next_start), Vec::new()));
        }
    }
    // The queue's new lanes wait for the batches to be read, and one tenant's limit must not delay them.
    let spills_all = backlog.config.outgoing && is_slow;
    if trimmed.is_empty() && !spills_all {
        return;
    }

    let mut fresh = Vec::new();
    for item in backlog.window.items() {
        let (sequence, flow) = (item.message.entry.sequence, trimmed.get_mut(&item.flow));
        let is_spilled = flow.as_ref().is_some_and(|(kept, ..)| kept.fresh.is_some());
        fresh.extend((item.is_fresh() && (is_spilled || spills_all)).then_some(sequence));
        flow.filter(|_| !item.is_claimed()).into_iter().for_each(|it| it.2.push(sequence));
    }
    fresh.sort_unstable();
    backlog.spill_in_place(fresh.into_iter());
    for (id, (kept, sleeps_until, mut unclaimed)) in trimmed {
        unclaimed.sort_unstable();
        evict(backlog, intake, id, kept, &unclaimed);
        scheduler.handle_evicted(id, backlog);
        sleeps_until
            .into_iter()
            .for_each(|at| intake.refills.sleep(backlog.window.flows[id].flow, at));
    }
}

/// Takes the newest of a flow's `unclaimed` messages out of the window.
fn evict(
    backlog: &mut Backlog,
    intake: &mut Intake,
    id: FlowId,
    kept: Kept,
    unclaimed: &[Sequence],
) {
    let flow = backlog.window.flows[id].flow;
    let (fresh, parked): (Vec<Sequence>, Vec<_>) =
        unclaimed.iter().partition(|&&sequence| backlog.window[sequence].is_fresh());
    for &sequence in fresh.iter().skip(kept.fresh.unwrap_or(usize::MAX)).rev() {
        intake.refills.evict_fresh(&backlog.window[sequence].message.entry, backlog);
        backlog.evict(sequence);
    }
    for &sequence in parked.iter().skip(kept.parked.unwrap_or(usize::MAX)) {
        // A key's messages go together with their head, which is unclaimed only if they all are.
        let Some(head) = backlog.window.get(sequence).filter(|it| it.head) else { continue };
        let key = head.message.entry.key;
        key.into_iter().for_each(|key| backlog.evict_after(key, sequence));
        backlog.evict(sequence);
        intake.refills.list(flow, key.map_or(Parked::Row(sequence), Parked::KeyQueue));
    }
}

//! No read costs more because of a backlog or bad statistics, or locks a slot that it does not need.

use std::collections::BTreeMap;

use sendoff_core::{Bounds, RangeSet, State, Time, store::*};
use sendoff_devdb::testing::fresh_database;

use crate::{
    db::{Db, Session, private_server},
    rig::{Rig, enqueue, row},
};

const PLAN_MODES: [&str; 3] = ["auto", "force_generic_plan", "force_custom_plan"];
/// Messages in a round, which also make one key queue.
const ROUND: usize = 20;

async fn rig(url: String, mode: &str) -> Rig {
    let name = url.rsplit_once('/').unwrap().1;
    Session::open(&url)
        .await
        .text(&format!("alter database {name} set plan_cache_mode = {mode}"))
        .await;
    Rig::on(Db::at(url).await, Bounds { round: ROUND, ..Bounds::default() }).await
}

/// Adds key queues. The first half of each has parked rows, and the rest is in chunks.
/// The same entries are also spilled, in a flow for each key queue and in one flow for all.
async fn park(rig: &mut Rig, lines: usize) -> Vec<Entry> {
    let entries =
        rig.produce(&enqueue(lines * ROUND, &format!("'{lines} ' || (n - 1) / {ROUND}"))).await;
    let mut changes = Changes::default();
    for line in entries.chunks(ROUND) {
        let (front, back) = line.split_at(ROUND / 2);
        let timed = |&entry: &Entry| {
            row(Entry { due: Some(Time(entry.sequence)), ..entry }, State::Retrying)
        };
        changes.rows.extend(front.iter().map(timed));
        changes.chunks.extend(back.chunks(2).map(<[_]>::to_vec));
        for flow in [Flow(line[0].sequence), Flow::NONE] {
            changes.spills.push(line.iter().map(|&entry| Entry { flow, ..entry }).collect());
            changes.flows.insert(flow, Some(FlowState::default()));
        }
    }
    rig.settle(&entries, changes).await;
    entries
}

/// Makes each call of a working relay on one key, and gives `done` the name of each as it ends.
async fn work(rig: &mut Rig, line: &[Entry], mut done: impl AsyncFnMut(&'static str)) {
    let (first, last, lease) = (line[0], line[ROUND - 1], rig.lane.lease);
    let nothing = Fetch { limit: ROUND, now: Time(i64::MAX), ..Fetch::default() };
    let batches = Fetch { batches: Some(first.sequence), ..nothing.clone() };
    assert_eq!(rig.fetch(batches).await.batches.len(), 1);
    done("batches").await;
    let due = Fetch { due: Some(((Time(first.sequence), 0), 5)), ..nothing.clone() };
    assert_eq!(rig.fetch(due).await.due.len(), 5);
    done("due").await;
    let unhandled = Fetch { unhandled: Some((0..i64::MAX, 5)), ..nothing.clone() };
    assert!(rig.fetch(unhandled).await.unhandled.is_empty());
    done("unhandled").await;
    let spilled = vec![(Flow(first.sequence), 0, 5), (Flow::NONE, first.sequence, 5)];
    assert_eq!(rig.fetch(Fetch { spilled, ..nothing.clone() }).await.spilled.len(), 10);
    done("spilled").await;
    let rows = Fetch { rows: vec![first.sequence], tenants: Some(0), ..nothing.clone() };
    assert_eq!(rig.fetch(rows).await.rows.len(), 1);
    done("rows").await;
    let first_spilled = format!("select sendoff.first_spilled({}, '{{}}')", lease.lane);
    rig.db.text(&first_spilled).await;
    done("first spilled").await;
    let lines = Fetch { key_queues: vec![(first.key.unwrap(), 0, ROUND)], ..nothing };
    assert_eq!(rig.fetch(lines).await.key_queues.len(), ROUND);
    done("lines").await;
    for step in [1, 2, ROUND - 1] {
        let positions: Vec<_> = line.iter().step_by(step).map(|entry| entry.position).collect();
        rig.hand.load(lease, &positions).await.unwrap();
    }
    done("load").await;
    let ranges = RangeSet::starting_at(first.position).ranges().to_vec();
    assert_eq!(
        rig.hand
            .scan(&Scan { ranges, limit: ROUND, watermark: 0, ..rig.sorting.sorter.scan() })
            .await
            .unwrap()
            .messages
            .len(),
        ROUND
    );
    done("scan").await;

    let id = format!("select sendoff.reschedule('{}', now())", id_of(rig, last).await);
    assert_eq!(rig.db.text(&id).await, "rescheduled");
    done("reschedule").await;
    rig.db.text(&enqueue(1, "null")).await;
    let round = rig.sorting.next(&rig.hand).await.unwrap();
    rig.hand.commit_round(&round).await.unwrap();
    rig.hand.feed(round.previous.number).await.unwrap();
    done("round").await;
    let command = Some((rig.command().await.unwrap().id, 1));
    done("command").await;
    let (position, topic) = (first.position, "next".into());
    let follow_ups = vec![FollowUp::new(position, topic, State::Dead, false)];
    let unspilled = vec![(Flow::NONE, ChunkSlot { chunk: last.sequence, index: 1 })];
    let flows = [(Flow::NONE, Some(FlowState::default())), (Flow(1), None)].into();
    let changes =
        Changes { command, follow_ups, unparked: vec![0], unspilled, flows, ..Changes::default() };
    rig.settle(&[], changes).await;
    done("checkpoint").await;
    rig.sort().await;
}

async fn id_of(rig: &Rig, entry: Entry) -> String {
    let loaded = rig.hand.load(rig.lane.lease, &[entry.position]).await.unwrap();
    loaded[0].envelope.as_ref().unwrap().id.clone()
}

/// The buffers that each call touches.
async fn buffers(rig: &mut Rig, line: &[Entry]) -> BTreeMap<&'static str, u64> {
    let meter = rig.db.session("select pg_stat_statements_reset()").await;
    let mut costs = BTreeMap::new();
    work(rig, line, async |call| {
        let read = "select sum(shared_blks_hit + shared_blks_read) from pg_stat_statements
            where query like '%sendoff.%'; select from pg_stat_statements_reset()";
        costs.insert(call, meter.text(read).await.trim().parse().unwrap());
    })
    .await;
    costs
}

#[tokio::test]
async fn reads_stay_level_as_tables_that_were_analyzed_while_empty_grow() {
    let settings = private_server().setting("shared_preload_libraries", "pg_stat_statements");
    let server = settings.setting("autovacuum", "off").start().unwrap();
    for mode in PLAN_MODES {
        let mut rig = rig(server.create_database(mode).unwrap(), mode).await;
        rig.db.text("create extension pg_stat_statements; analyze").await;
        let few = park(&mut rig, 2).await;
        // Enough calls for each statement to settle on a plan.
        for _ in 0..7 {
            work(&mut rig, &few[..ROUND], async |_| {}).await;
        }
        let before = buffers(&mut rig, &few[..ROUND]).await;

        let many = park(&mut rig, 2000).await;
        for line in many.chunks(ROUND).step_by(999) {
            for (call, cost) in buffers(&mut rig, line).await {
                // Indexes get deeper.
                assert!(
                    cost <= before[call] * 3 + 10,
                    "{mode}: {call} went from {} to {cost}",
                    before[call]
                );
            }
        }
    }
}

#[tokio::test]
async fn no_call_locks_a_slot_that_it_does_not_read() {
    for mode in PLAN_MODES {
        let mut rig = rig(fresh_database(), mode).await;
        let line = park(&mut rig, 1).await;
        let _recycling =
            rig.db.session("begin; lock sendoff.log_0, sendoff.log_2, sendoff.log_15").await;
        let watcher = rig.db.session("").await;
        let blocked = watcher.until(
            "select count(*) > 0 from pg_stat_activity where datname = current_database() and wait_event = 'relation'",
        );
        let calls = async {
            for _ in 0..7 {
                work(&mut rig, &line, async |_| {}).await;
            }
            // One session, so that it comes to its generic plans.
            for _ in 0..7 {
                let id = rig.db.text("select sendoff.enqueue('q', '1')").await;
                let amend =
                    format!("select sendoff.reschedule('{id}', now()), sendoff.cancel('{id}')");
                assert_eq!(rig.db.text(&amend).await, "rescheduled|cancelled");
                rig.sort().await;
                let id = id_of(&rig, line[0]).await;
                rig.db.text(&format!("select sendoff.cancel('{id}')")).await;
            }
        };
        tokio::select! {
            () = calls => {}
            () = blocked => panic!("{mode}: {}", watcher.text("select query from pg_stat_activity where wait_event = 'relation'").await),
        }
    }
}

//! One pass of retention: rotate, recycle each slot that is due, sweep the rest, then pack the history.

use std::time::Duration;

use sendoff_core::{Archived, Event, Retention, Step, text::storable};
use tokio::time::{Instant, sleep};
use tokio_postgres::{Row, error::SqlState, types::Type};

use super::{HeldUp, Pruned, Pruner, archive};
use crate::{Error, pool::Params};

/// A page is sized to take about this long.
const STEP: Duration = Duration::from_millis(100);
/// A relay leaves the rest of a long history to its next pass, so that recycling does not wait for it.
const MAX_PACKING: Duration = Duration::from_mins(1);
const FIRST_PAGE: i32 = 256;
const LARGEST_PAGE: i32 = 16_384;
/// The longest reason that is kept from an archive, in characters.
const REASON: usize = 500;

pub(super) struct Pass<'a> {
    pruner: &'a Pruner,
    policy: &'a Retention,
    /// Whether to take every slot that may hold something prunable, with no pause between steps.
    thorough: bool,
    progress: &'a mut Progress,
    page: i32,
}

/// What is known of a pass even if it is dropped midway.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) pruned: Pruned,
    /// When the archive was given the page that it has yet to answer for.
    pub(super) storing_since: Option<Instant>,
}

/// Why a stage ended early.
enum Stop {
    Held(HeldUp),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

fn held_up(ended: Result<(), Stop>) -> Result<Option<HeldUp>, Error> {
    match ended {
        Ok(()) => Ok(None),
        Err(Stop::Held(held)) => Ok(Some(held)),
        Err(Stop::Failed(error)) => Err(error),
    }
}

fn check_blocker(row: &Row) -> Result<(), Stop> {
    let blocker: Option<&str> = row.get("blocker");
    blocker.map_or(Ok(()), |blocker| Err(Stop::Held(HeldUp::blocked(blocker))))
}

fn count(row: &Row, column: &str) -> u64 {
    row.get::<_, i64>(column).unsigned_abs()
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        pruner: &'a Pruner,
        policy: &'a Retention,
        thorough: bool,
        progress: &'a mut Progress,
    ) -> Self {
        Self { pruner, policy, thorough, progress, page: FIRST_PAGE }
    }

    /// Whether it closed the current slot, or `None` if that is due and no other slot is empty.
    pub(super) async fn rotate(&self) -> Result<Option<bool>, Error> {
        Ok(self.call("select sendoff.rotate($1)", params![self.thorough => BOOL]).await?.get(0))
    }

    /// Recycles the slots that are due. One that is blocked does not hold up the others.
    pub(super) async fn recycle(&mut self) -> Result<Option<HeldUp>, Error> {
        let due = self.call("select sendoff.due_slots($1)", params![self.thorough => BOOL]).await?;
        let (mut first, mut full) = (None, None);
        for slot in due.get::<_, Vec<i32>>(0) {
            match held_up(self.recycle_slot(slot).await) {
                // A later slot may need less room, and the sweeps may make some.
                Err(error) if error.is_disk_full() => full = full.or(Some(slot)),
                Err(error) => return Err(error),
                Ok(Some(held)) if held.failing => return Ok(Some(held)),
                Ok(held) => first = first.or(held),
            }
        }
        let Some(slot) = full else { return Ok(first) };
        let sql = include_str!("../../sql/space_to_recycle.sql");
        let sizes = self.call(sql, params![slot => INT4]).await?;
        Ok(Some(HeldUp::disk_full(sizes.get(0), sizes.get(1))))
    }

    /// Sweeps what is not in a slot, and returns the worse of what held that up and `so_far`.
    pub(super) async fn finish(mut self, so_far: Option<HeldUp>) -> Result<Option<HeldUp>, Error> {
        if self.thorough {
            self.pruner.database.pool.query("delete from sendoff.sweeps", &[]).await?;
        }
        match self.sweep_all().await {
            Ok(kept) => Ok(kept.into_iter().chain(so_far).max_by_key(|held| held.failing)),
            // What held up the slots says more, such as how much room they need.
            Err(error) if error.is_disk_full() => {
                so_far.filter(|held| held.failing).map(Some).ok_or(error)
            }
            Err(error) => Err(error),
        }
    }

    async fn sweep_all(&mut self) -> Result<Option<HeldUp>, Error> {
        // This too writes to the history. If there is no room, the other sweeps must still delete.
        let kept = match held_up(self.sweep_kept().await) {
            Err(error) if error.is_disk_full() => Some(HeldUp::failing(error.to_string())),
            kept => kept?,
        };
        self.progress.pruned.forgotten += self.sweep("messages").await?;
        self.progress.pruned.dedupe_keys += self.sweep("keys").await? + self.sweep("ids").await?;
        self.sweep("checkpoints").await?;
        self.sweep("rounds").await?;
        while self.step("select sendoff.sweep_deleted($1)", &[]).await?.get(0) {}
        self.pack().await?;
        Ok(kept)
    }

    async fn pack(&mut self) -> Result<(), Error> {
        self.page = FIRST_PAGE;
        let (began, thorough) = (Instant::now(), self.thorough);
        while thorough || began.elapsed() < MAX_PACKING {
            let sql = "select * from sendoff.pack_page($2, $1)";
            let page = self.step(sql, params![thorough => BOOL]).await?;
            self.progress.pruned.packed += count(&page, "merged");
            if page.get("done") {
                break;
            }
        }
        Ok(())
    }

    async fn recycle_slot(&mut self, slot: i32) -> Result<(), Stop> {
        loop {
            self.page = FIRST_PAGE;
            loop {
                let sql = "select * from sendoff.retain_needed($2, $1)";
                let retained = self.step(sql, params![slot => INT4]).await?;
                self.progress.pruned.kept += count(&retained, "moved");
                check_blocker(&retained)?;
                if retained.get("done") {
                    break;
                }
            }
            self.page = FIRST_PAGE;
            while self.retire_page(slot).await? {}

            let recycled =
                self.call("select * from sendoff.recycle($1)", params![slot => INT4]).await?;
            check_blocker(&recycled)?;
            // With no size, a replay or a new queue has rewound retention, so the loop starts
            // again.
            if let Some(bytes) = recycled.get::<_, Option<i64>>("bytes") {
                self.progress.pruned.slots += 1;
                self.progress.pruned.bytes += bytes.unsigned_abs();
                return Ok(());
            }
        }
    }

    /// Returns whether there was a page.
    async fn retire_page(&mut self, slot: i32) -> Result<bool, Stop> {
        let page = self.step("select sendoff.to_retire($2, $1)", params![slot => INT4]).await?;
        let positions =
            page.get::<_, Option<Vec<i64>>>(0).filter(|positions| !positions.is_empty());
        let Some(positions) = positions else { return Ok(false) };
        self.archive(&positions).await?;

        let (sql, archive) = ("select sendoff.retire($2, $3, $4, $1)", &self.policy.archive);
        let params = params![slot => INT4, positions => INT8_ARRAY, *archive => TEXT];
        self.prune(sql, params).await?;
        Ok(true)
    }

    async fn sweep_kept(&mut self) -> Result<(), Stop> {
        self.page = FIRST_PAGE;
        loop {
            let page = self.step("select * from sendoff.kept_page($1)", &[]).await?;
            let Some(positions) = page.get::<_, Option<Vec<i64>>>("prunable") else {
                return Ok(());
            };
            self.archive(&positions).await?;

            let (through, archive) = (page.get::<_, Option<i64>>("through"), &self.policy.archive);
            let params = params![positions => INT8_ARRAY, through => INT8, *archive => TEXT];
            self.prune("select sendoff.retire_kept($2, $3, $4, $1)", params).await?;
            if through.is_none() {
                return Ok(());
            }
        }
    }

    async fn sweep(&mut self, what: &str) -> Result<u64, Error> {
        self.page = FIRST_PAGE;
        let mut removed = 0;
        loop {
            let sql = "select * from sendoff.prune_page($2, $1)";
            let row = self.step(sql, params![what => TEXT]).await?;
            removed += count(&row, "removed");
            if row.get("done") {
                return Ok(removed);
            }
        }
    }

    /// Gives messages to the policy's archive, if it has one.
    async fn archive(&mut self, positions: &[i64]) -> Result<(), Stop> {
        let Some(name) = self.policy.archive.as_ref().filter(|_| !positions.is_empty()) else {
            return Ok(());
        };
        let Some(archive) = self.pruner.archive.as_ref().filter(|ours| ours.name() == *name) else {
            return Err(Stop::Held(HeldUp::failing(format!(
                "messages past retention must go to the archive {name}, which is not configured where \
                 retention runs: configure it, or remove it with `sendoff apply --force`"
            ))));
        };
        let started = Instant::now();
        let messages = self.read(positions).await?;
        if messages.is_empty() {
            return Ok(());
        }
        self.progress.storing_since = Some(Instant::now());
        let stored = archive::store(&**archive, &messages).await;
        self.progress.storing_since = None;
        self.observe(Step::Archive, stored.is_ok(), messages.len(), started);
        let failure = |why: String| {
            let why = storable(&why, REASON);
            Stop::Held(HeldUp::failing(format!("the archive {name} failed: {why}")))
        };
        stored.map_err(failure)?;
        self.progress.pruned.archived += messages.len() as u64;
        Ok(())
    }

    /// Reads messages for the archive, in smaller parts if a whole page times out.
    async fn read(&self, positions: &[i64]) -> Result<Vec<Archived>, Error> {
        let (mut messages, mut rest, mut most) = (Vec::new(), positions, positions.len());
        while !rest.is_empty() {
            let (part, later) = rest.split_at(most.min(rest.len()));
            match archive::read(&self.pruner.database.pool, part).await {
                Err(error) if smaller_may_pass(&error) && most > 1 => most = most.div_ceil(4),
                read => {
                    messages.extend(read?);
                    rest = later;
                }
            }
        }
        Ok(messages)
    }

    /// Runs a step that takes messages out of the log, and counts them.
    async fn prune(&mut self, sql: &str, params: &Params<'_>) -> Result<(), Error> {
        let started = Instant::now();
        let removed = self.step(sql, params).await.map(|row| row.get::<_, i64>(0).unsigned_abs());
        if !matches!(removed, Ok(0)) {
            let count = *removed.as_ref().unwrap_or(&0) as usize;
            self.observe(Step::Prune, removed.is_ok(), count, started);
        }
        self.progress.pruned.expired += removed?;
        Ok(())
    }

    /// Runs a statement whose first parameter is the size of its page, and then `params`.
    async fn step(&mut self, sql: &str, params: &Params<'_>) -> Result<Row, Error> {
        loop {
            let (started, page) = (Instant::now(), self.page);
            let params = [&[(&page as _, Type::INT4)], params].concat();
            let row = self.call(sql, &params).await;
            self.page = match started.elapsed() {
                _ if row.is_err() => page / 4,
                took if took > STEP * 2 => page / 2,
                took if took < STEP / 2 => page * 2,
                _ => page,
            }
            .clamp(1, LARGEST_PAGE);
            if row.as_ref().is_err_and(smaller_may_pass) && page > 1 {
                continue;
            }
            // A relay leaves half the time to other work.
            if !self.thorough && started.elapsed() > STEP / 10 {
                sleep(started.elapsed()).await;
            }
            return row;
        }
    }

    async fn call(&self, sql: &str, params: &Params<'_>) -> Result<Row, Error> {
        self.pruner.database.pool.query_one(sql, params).await
    }

    fn observe(&self, step: Step, succeeded: bool, count: usize, started: Instant) {
        Event::new(step, succeeded, count, started.elapsed()).tell(self.pruner.observer.as_deref());
    }
}

fn smaller_may_pass(error: &Error) -> bool {
    let codes = [SqlState::QUERY_CANCELED, SqlState::T_R_DEADLOCK_DETECTED];
    matches!(error, Error::Timeout(_)) || codes.iter().any(|code| error.has_code(code))
}

//! The messages of schedules that tick each second. Times are in microseconds since 1970.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use sendoff::Missed;

use crate::message::SECOND;

/// A tick is missed if no relay gets to it within this.
pub(crate) const GRACE: i64 = 5 * SECOND;
/// A relay decides by the time at which its statement began, which may be this long before `created_at`.
const MAX_STATEMENT: i64 = 2 * SECOND;

/// The message of one tick.
#[derive(PartialEq)]
pub(crate) struct Run {
    pub(crate) id: String,
    pub(crate) created_at: i64,
}

#[derive(Default)]
pub(crate) struct Ticks {
    /// Each schedule's rule, and a time by which it existed.
    rules: BTreeMap<&'static str, (Missed, i64)>,
    runs: BTreeMap<String, BTreeMap<i64, Run>>,
}

impl Ticks {
    pub(crate) fn watch(&mut self, schedule: &'static str, missed: Missed, since: i64) {
        self.rules.insert(schedule, (missed, since));
    }

    /// Records a request for a tick.
    pub(crate) fn arrive(&mut self, schedule: &str, tick: i64, run: Run) -> Result<()> {
        let what = format!("the tick {tick} of the schedule {schedule}");
        ensure!(tick % SECOND == 0 && tick <= run.created_at, "{what} is not one that was due");
        let runs = self.runs.entry(schedule.into()).or_default();
        ensure!(runs.get(&tick).is_none_or(|first| *first == run), "{what} has two messages");
        runs.insert(tick, run);
        Ok(())
    }

    /// Checks that every schedule has ticked since a time.
    pub(crate) fn check_reached(&self, time: i64) -> Result<()> {
        self.rules.keys().try_for_each(|&schedule| {
            let last = self.runs.get(schedule).and_then(|runs| runs.range(time..).next());
            last.map(drop).with_context(|| format!("the schedule {schedule} has stopped ticking"))
        })
    }

    /// Checks that each schedule skipped just the ticks that its rule says.
    pub(super) fn check(&self) -> Result<()> {
        for (&schedule, &(missed, since)) in &self.rules {
            let mut expected = (since / SECOND + 1) * SECOND;
            let runs = self.runs.get(schedule).into_iter().flat_map(|runs| runs.range(expected..));
            for (&tick, &Run { created_at, .. }) in runs.collect::<Vec<_>>() {
                let age = |tick| created_at - tick;
                let may_skip = match missed {
                    Missed::Latest => age(expected) > GRACE && age(tick) < SECOND + MAX_STATEMENT,
                    Missed::None => age(tick - SECOND) > GRACE,
                    _ => false,
                };
                ensure!(
                    tick == expected || may_skip,
                    "the schedule {schedule} has no message for its ticks in {expected}..{tick}"
                );
                ensure!(
                    missed == Missed::All || age(tick) <= GRACE + MAX_STATEMENT,
                    "the schedule {schedule} has a message for the missed tick {tick}"
                );
                expected = tick + SECOND;
            }
        }
        Ok(())
    }

    /// How many ticks got no message.
    pub(crate) fn skipped(&self) -> usize {
        let skipped = |runs: &BTreeMap<i64, Run>| {
            let (first, last) = (runs.first_key_value()?.0, runs.last_key_value()?.0);
            Some(((last - first) / SECOND) as usize + 1 - runs.len())
        };
        self.runs.values().filter_map(skipped).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::ops::RangeInclusive;

    use super::*;

    /// The violation when the first tick is on time, and the next ones are all made at `second`.
    fn verdict(missed: Missed, next: RangeInclusive<i64>, second: i64) -> String {
        let mut ticks = Ticks::default();
        ticks.watch("s", missed, 0);
        for (tick, second) in next.map(|tick| (tick, second)).chain([(1, 1)]) {
            let run = Run { id: tick.to_string(), created_at: second * SECOND + 1000 };
            ticks.arrive("s", tick * SECOND, run).unwrap();
        }
        ticks.check().map_or_else(|error| error.to_string(), |()| "".into())
    }

    #[test]
    fn each_rule_passes_what_it_promises() {
        assert_eq!(verdict(Missed::All, 2..=20, 20), "");
        assert_eq!(verdict(Missed::Latest, 20..=20, 20), "");
        assert_eq!(verdict(Missed::Latest, 2..=5, 5), "");
        assert_eq!(verdict(Missed::None, 16..=20, 20), "");
    }

    #[test]
    fn a_lost_tick_is_caught() {
        for (missed, next, second) in [
            (Missed::All, 3..=20, 20),
            (Missed::Latest, 5..=5, 5),
            (Missed::Latest, 16..=20, 20),
            (Missed::None, 20..=20, 20),
        ] {
            let verdict = verdict(missed, next, second);
            assert!(verdict.contains("has no message for its ticks in 2000000.."), "{verdict}");
        }
    }

    #[test]
    fn a_missed_tick_that_runs_is_caught() {
        for missed in [Missed::Latest, Missed::None] {
            assert!(verdict(missed, 2..=20, 20).ends_with("for the missed tick 2000000"));
        }
    }

    #[test]
    fn a_doubled_early_or_stopped_tick_is_caught() {
        let (mut ticks, run) =
            (Ticks::default(), |id: &str| Run { id: id.into(), created_at: SECOND });
        ticks.watch("s", Missed::All, 0);
        assert!(
            ticks.arrive("s", SECOND, run("a")).and(ticks.arrive("s", SECOND, run("a"))).is_ok()
        );
        assert!(
            ticks.arrive("s", SECOND, run("b")).unwrap_err().to_string().ends_with("two messages")
        );
        assert!(
            ticks.arrive("s", 2 * SECOND, run("c")).unwrap_err().to_string().ends_with("was due")
        );
        assert!(ticks.check_reached(SECOND).is_ok() && ticks.check_reached(2 * SECOND).is_err());
    }
}

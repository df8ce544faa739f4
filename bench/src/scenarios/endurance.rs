//! Steady traffic beside a transaction that stays open: does the last minute look like the first?

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use comfy_table::{Table, presets::ASCII_MARKDOWN};

use super::{Figure, Plan, Scenario};
use crate::{
    message,
    report::quantile,
    run::{Run, Target, Workload},
    traffic::{Pace, Producers, Traffic, Written, millis},
};

pub(super) struct Endurance {
    pub(super) obstacle: Obstacle,
    pub(super) minutes: usize,
    pub(super) pace: Pace,
}

/// The transaction that stays open for the whole run. At the end it commits the run's last message.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Obstacle {
    /// Keeps vacuum from removing any row.
    Snapshot,
    /// Has enqueued, so it also keeps every later gap from closing.
    Writer,
}

#[async_trait(?Send)]
impl Scenario for Endurance {
    fn plan(&self) -> Plan {
        let (name, title) = match self.obstacle {
            Obstacle::Snapshot => ("endurance-snapshot", "steady traffic under a held snapshot"),
            Obstacle::Writer => ("endurance-writer", "steady traffic beside an open writer"),
        };
        Plan {
            name,
            title,
            figures: &[
                Figure { unit: "last messages/s", decimals: 0 },
                Figure { unit: "÷ first", decimals: 3 },
                Figure { unit: "last p99 ms", decimals: 2 },
                Figure { unit: "÷ first", decimals: 2 },
            ],
            messages: self.minutes * 60 * self.pace.rate,
            workload: Workload::default(),
        }
    }

    fn is_long(&self) -> bool {
        true
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let consumer = run.start(Target::Handler).await?;
        let (open, enqueue) = run.producer().await?;
        let last = run.messages - 1;
        let enqueue_last = async || open.execute(&enqueue, &[&message::payload(last)]).await;
        if self.obstacle == Obstacle::Snapshot {
            open.batch_execute("begin isolation level repeatable read; select 1").await?;
        } else {
            open.batch_execute("begin").await?;
            enqueue_last().await?;
        }
        // Wait for the relay to start, or a slow first minute would make the last look better.
        run.wait_for_count("select count(owner) from sendoff.lanes", 2, Duration::from_millis(50))
            .await?;

        let traffic = Traffic::start(&Producers::connect(run).await?, self.pace, 0..last);
        let (since, written) = (traffic.since, traffic.finish().await?);
        if self.obstacle == Obstacle::Snapshot {
            enqueue_last().await?;
        }
        open.batch_execute("commit").await?;
        let arrivals = run.finish(consumer).await?;

        let length = Duration::from_secs_f64(run.messages as f64 / self.pace.rate as f64);
        let periods = periods(since, length, &written, &arrivals)?;
        let (commits, each) = (written.commits.len(), self.pace.per_transaction);
        eprintln!("{commits} commits of {each}, and {} rollbacks", written.rollbacks);
        eprintln!("{}", table(&periods));
        let (first, last) = (&periods[0], &periods[periods.len() - 1]);
        Ok(vec![last.delivered, last.delivered / first.delivered, last.p99, last.p99 / first.p99])
    }
}

/// One minute, or a third of a run that is shorter than three.
struct Period {
    /// In seconds from the start.
    end: f64,
    /// Messages a second.
    committed: f64,
    delivered: f64,
    /// Messages that were due by its end, and not yet committed.
    shortfall: usize,
    /// Milliseconds from the commit's reply to the handler.
    p50: f64,
    p99: f64,
    /// Measured from each message's planned time, so it includes the producer's delay and the commit.
    p99_from_due: f64,
}

fn periods(
    since: SystemTime,
    length: Duration,
    written: &Written,
    arrivals: &[SystemTime],
) -> Result<Vec<Period>> {
    let span = (length / 3).min(Duration::from_secs(60));
    let period = |nth: u32| {
        let times = since + span * nth..since + span * (nth + 1);
        let (mut from_commit, mut from_due, mut shortfall) = (Vec::new(), Vec::new(), 0);
        for commit in &written.commits {
            if times.contains(&commit.answered) {
                for &arrival in &arrivals[commit.numbers.clone()] {
                    from_commit.push(millis(commit.answered, arrival));
                    from_due.push(millis(commit.due, arrival));
                }
            } else if commit.due < times.end && times.end <= commit.answered {
                shortfall += commit.numbers.len();
            }
        }
        ensure!(!from_commit.is_empty(), "nothing was committed for {span:?}");
        from_commit.sort_by(f64::total_cmp);
        from_due.sort_by(f64::total_cmp);
        let delivered = arrivals.iter().filter(|&at| times.contains(at)).count();
        Ok(Period {
            end: (span * (nth + 1)).as_secs_f64(),
            committed: from_commit.len() as f64 / span.as_secs_f64(),
            delivered: delivered as f64 / span.as_secs_f64(),
            shortfall,
            p50: quantile(&from_commit, 0.5),
            p99: quantile(&from_commit, 0.99),
            p99_from_due: quantile(&from_due, 0.99),
        })
    };
    (0..(length.as_nanos() / span.as_nanos()) as u32).map(period).collect()
}

fn table(periods: &[Period]) -> Table {
    let mut table = Table::new();
    let header =
        ["to", "committed/s", "shortfall", "delivered/s", "p50 ms", "p99 ms", "p99 from due"];
    table.load_preset(ASCII_MARKDOWN).set_header(header);
    for Period { end, committed, delivered, shortfall, p50, p99, p99_from_due } in periods {
        table.add_row([
            format!("{end:.0} s"),
            format!("{committed:.0}"),
            shortfall.to_string(),
            format!("{delivered:.0}"),
            format!("{p50:.2}"),
            format!("{p99:.2}"),
            format!("{p99_from_due:.2}"),
        ]);
    }
    table
}

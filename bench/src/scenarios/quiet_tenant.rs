//! How long a quiet tenant's messages wait behind another tenant's flood.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use sendoff::{Answer, engine::Engine};
use tokio::time::{interval, sleep};
use tokio_util::sync::CancellationToken;

use super::{Figure, Plan, Scenario, latency};
use crate::{
    consumer::Consumer,
    contestants::sendoff::{Filler, database, handlers, relay},
    message,
    run::{Run, Workload},
};

const FLOOD_TAKES: Duration = Duration::from_millis(50);
const QUIET_INTERVAL: Duration = Duration::from_millis(50);
/// The most that the quiet tenant sends. They last beyond the timeout of the first attempts that hang.
const QUIET_MESSAGES: usize = 700;
const ENQUEUE: &str = "select sendoff.enqueue('bench', $1::text, tenant => 'quiet')";

/// What becomes of the flood's messages.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum QuietTenant {
    Healthy,
    Failing,
    Hanging,
    Limited,
}

#[async_trait(?Send)]
impl Scenario for QuietTenant {
    fn plan(&self) -> Plan {
        let (name, title) = match self {
            Self::Healthy => ("quiet-tenant", "wait behind a flood (lower is better)"),
            Self::Failing => ("quiet-tenant-failing", "wait behind a flood that fails"),
            Self::Hanging => ("quiet-tenant-hanging", "wait behind a flood that hangs"),
            Self::Limited => ("quiet-tenant-limited", "wait behind a flood at its rate limit"),
        };
        let figures = &[
            Figure { unit: "p50 ms", decimals: 1 },
            Figure { unit: "p99 ms", decimals: 1 },
            Figure { unit: "cold start s", decimals: 2 },
        ];
        Plan { name, title, figures, messages: 1_000_000, workload: Workload::default() }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let count = (run.messages / 10).clamp(20, QUIET_MESSAGES);
        run.tally.expect(count);
        let set = "select sendoff.set_tenant('bench', 'flood', rate => $1, paused => $2)";
        let rate = (*self == Self::Limited).then_some("100/s");
        run.client.execute(set, &[&rate, &true]).await?;
        Filler { count: run.messages, tenant: Some("flood"), ..Filler::default() }
            .enqueue(run)
            .await?;
        run.client.execute(ENQUEUE, &[&message::payload(0)]).await?;
        // A relay with no queue only sorts.
        Engine::new(Arc::new(database(run)?.store())).run_until_idle(pending()).await;
        run.vacuum().await?;

        let (flooded, over) = (Arc::new(AtomicBool::new(false)), CancellationToken::new());
        let consumer = self.start(run, flooded.clone(), over.clone())?;
        let cold_start = run.tally.arrival(0).await?.duration_since(consumer.since)?;

        let (mut departures, mut ticks, warm_up) =
            (Vec::new(), interval(QUIET_INTERVAL), count / 10);
        for number in 1..count {
            ticks.tick().await;
            if number == warm_up {
                run.client.execute(set, &[&rate, &false]).await?;
            }
            departures.push(SystemTime::now());
            run.client.execute(ENQUEUE, &[&message::payload(number)]).await?;
        }
        let done = async {
            run.tally.wait().await;
            over.cancel();
        };
        consumer.stop_after(done).await?;
        ensure!(flooded.load(Relaxed), "none of the flood's messages started");

        let arrivals = run.tally.arrivals()?;
        let mut figures = latency::percentiles(&departures[warm_up - 1..], &arrivals[warm_up..])?;
        figures.push(cold_start.as_secs_f64());
        Ok(figures)
    }
}

impl QuietTenant {
    /// A relay that sets `flooded` when one of the flood starts. Nothing hangs once the run is `over`.
    fn start(
        self,
        run: &Run,
        flooded: Arc<AtomicBool>,
        over: CancellationToken,
    ) -> Result<Consumer> {
        let tally = run.tally.clone();
        let handlers = handlers(move |payload| {
            let is_flood = Filler::made(payload);
            if is_flood {
                flooded.store(true, Relaxed);
            } else {
                tally.handle(payload);
            }
            let over = over.clone();
            async move {
                match self {
                    _ if !is_flood => return Answer::Done,
                    Self::Hanging => over.cancelled().await,
                    _ => sleep(FLOOD_TAKES).await,
                }
                if self == Self::Failing { Answer::Retry("500".into()) } else { Answer::Done }
            }
        });
        relay(run, handlers)
    }
}

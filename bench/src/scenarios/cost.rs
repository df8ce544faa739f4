//! What a message costs in processor time and on disk, for sizing a server.

use anyhow::Result;
use async_trait::async_trait;
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};

use super::{Figure, Plan, Scenario};
use crate::{
    run::{Run, Target, Workload},
    traffic::{Pace, Producers, Traffic},
    usage::Usage,
};

const SIZE: &str = "select pg_database_size(current_database())";
/// One message a transaction, at a rate that does not saturate the machine.
const LIVE: Pace = Pace { rate: 10_000, per_transaction: 1 };

pub(super) struct Cost;

#[async_trait(?Send)]
impl Scenario for Cost {
    fn plan(&self) -> Plan {
        Plan {
            name: "cost",
            title: "processor microseconds and bytes for each message (lower is better)",
            figures: &[
                Figure { unit: "database, bulk enqueue", decimals: 2 },
                Figure { unit: "database, drain", decimals: 2 },
                Figure { unit: "relay, drain", decimals: 2 },
                Figure { unit: "database, one a transaction and delivered", decimals: 1 },
                Figure { unit: "bytes stored", decimals: 0 },
            ],
            messages: 1_000_000,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (bulk, live) = (run.messages, run.messages.div_ceil(20));
        let empty = run.count(SIZE).await?;
        let (enqueue, _) = each(run, bulk, run.enqueue(run.batches(None))).await?;
        run.vacuum().await?;
        let (drain, relay) =
            each(run, bulk, async { run.finish(run.start(Target::Handler).await?).await }).await?;
        let bytes = (run.count(SIZE).await? - empty) as f64 / bulk as f64;

        run.tally.expect(bulk + live);
        let (consumer, producers) =
            (run.start(Target::Handler).await?, Producers::connect(run).await?);
        let (together, _) =
            each(run, live, Traffic::start(&producers, LIVE, bulk..bulk + live).finish()).await?;
        run.tally.arrival(bulk + live - 1).await?;
        run.finish(consumer).await?;
        Ok(vec![enqueue, drain, relay, together, bytes])
    }
}

/// The microseconds that `work` takes for each message: in the database, and in this process.
async fn each<T>(
    run: &Run<'_>,
    messages: usize,
    work: impl Future<Output = Result<T>>,
) -> Result<(f64, f64)> {
    let before = (Usage::read(run).await?, own_micros()?);
    work.await?;
    let own = own_micros()? - before.1;
    let database = Usage::read(run).await?.since(&before.0).micros;
    Ok((database / messages as f64, own / messages as f64))
}

fn own_micros() -> Result<f64> {
    let own = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok((own.user_time() + own.system_time()).num_microseconds() as f64)
}

//! What a flood of messages that expire together costs another queue of the same relay.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use async_trait::async_trait;
use sendoff::{Handlers, QueueBuilder, Relay};
use tokio::time::{interval, sleep};

use super::{Figure, Plan, Scenario, latency};
use crate::{
    contestants::sendoff::{Handler, Rejects, database, queue, start},
    message,
    run::{Run, Workload},
};

const QUIET_INTERVAL: Duration = Duration::from_millis(20);
/// The time that each of the flood is given to be enqueued and sorted, beside two seconds for all.
const LEAD: Duration = Duration::from_micros(40);
const STEP: usize = 5000;
const FLOOD: &str =
    "select count(*) from sendoff.enqueue_many('{flood}', array_fill($1::text, array[$2::integer]),
    expires_ats => array_fill($3::timestamptz, array[$2]))";
const PAUSE: &str = r#"select sendoff.adjust_queue(id, true, '{}', '{"actor": "bench"}', 'pause')
    from sendoff.subscriptions where name = 'flood'"#;
const ENDED: &str = "select max(changed_at) from sendoff.parked";

pub(super) struct MassExpiry;

#[async_trait(?Send)]
impl Scenario for MassExpiry {
    fn plan(&self) -> Plan {
        Plan {
            name: "mass-expiry",
            title: "expire a paused backlog at once, and the waits of another queue meanwhile",
            figures: &[
                Figure::SECONDS,
                Figure { unit: "p50 ms", decimals: 1 },
                Figure { unit: "p99 ms", decimals: 1 },
            ],
            messages: 1_000_000,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (flood, database) = (QueueBuilder::new("flood").topics(["flood"]), database(run)?);
        database.declare(&[flood.clone().build()?], &[]).await?;
        run.client.batch_execute(PAUSE).await?;
        let relay = Relay::builder(&database).handle(queue(), Handlers::from(Handler::new(run)));
        let consumer = start(relay.handle(flood, Handlers::from(Rejects)))?;

        let count = (run.messages / 1000).max(20);
        run.tally.expect(count);
        let expiry = SystemTime::now() + Duration::from_secs(2) + LEAD * run.messages as u32;
        for done in (0..run.messages).step_by(STEP) {
            let step = STEP.min(run.messages - done) as i32;
            run.client.execute(FLOOD, &[&message::payload(0), &step, &expiry]).await?;
        }
        sleep(expiry.duration_since(SystemTime::now()).unwrap_or_default()).await;

        let (mut departures, mut ticks) = (Vec::new(), interval(QUIET_INTERVAL));
        for number in 0..count {
            ticks.tick().await;
            departures.push(SystemTime::now());
            let sql = "select sendoff.enqueue('bench', $1::text)";
            run.client.execute(sql, &[&message::payload(number)]).await?;
        }
        let sql = "select expired from sendoff.backlog where queue = 'flood'";
        run.wait_for_count(sql, run.messages, Duration::from_millis(250)).await?;
        consumer.stop_after(run.tally.wait()).await?;

        let ended: SystemTime = run.client.query_one(ENDED, &[]).await?.get(0);
        departures.truncate(departures.partition_point(|&at| at <= ended).max(1));
        let waits = latency::percentiles(&departures, &run.tally.arrivals()?)?;
        Ok([ended.duration_since(expiry)?.as_secs_f64()].into_iter().chain(waits).collect())
    }
}

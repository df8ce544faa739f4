//! Emptying a backlog into a real broker, beside that broker's own client with no database.

mod own_client;

use anyhow::{Error, Result};
use async_trait::async_trait;
use sendoff::{State, config::Config};
use sendoff_devdb::testing::brokers::{Broker, Kind, Mailbox};

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{QUEUE, database, start, work_until},
    run::{Run, Workload},
};

pub(super) const NATS: BrokerDrain = BrokerDrain(Kind::Nats);
pub(super) const RABBITMQ: BrokerDrain = BrokerDrain(Kind::RabbitMq);
pub(super) const REDIS: BrokerDrain = BrokerDrain(Kind::Redis);

const KEYS: usize = 10_000;
/// The numbers of messages in flight to try with the broker's own client. The fastest counts.
const WINDOWS: [usize; 3] = [512, 2048, 8192];

pub(super) struct BrokerDrain(Kind);

#[async_trait(?Send)]
impl Scenario for BrokerDrain {
    fn plan(&self) -> Plan {
        Plan {
            name: self.0.name(),
            title: "drain to the broker, beside its own client at its best with no database",
            figures: &[
                Figure::RATE,
                Figure { unit: "its own client", decimals: 0 },
                Figure { unit: "% of that", decimals: 0 },
            ],
            messages: if self.0 == Kind::RabbitMq { 100_000 } else { 500_000 },
            workload: Workload { keys: Some(KEYS), ..Workload::default() },
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.enqueue(run.batches(None)).await?;
        run.vacuum().await?;
        let mut best = 0.0_f64;
        for window in WINDOWS {
            let (_broker, mailbox) = self.fresh().await?;
            let took = own_client::publish(&mailbox, run.messages, window).await?;
            best = best.max(run.messages as f64 / took.as_secs_f64());
        }

        let (_broker, mailbox) = self.fresh().await?;
        let (kind, keys) = (self.0.name(), mailbox.keys());
        let file =
            format!("[queues.{QUEUE}]\ntopics = ['{QUEUE}']\n[queues.{QUEUE}.{kind}]\n{keys}");
        let relay = start(Config::parse("sendoff.toml", &file)?.relay(&database(run)?)?)?;
        let took = work_until(run, relay, State::Delivered, run.messages).await?;
        let received = mailbox.take().await.map_err(Error::from_boxed)?;
        received.iter().for_each(|message| run.tally.handle(&message.body));
        run.tally.arrivals()?;

        let rate = run.messages as f64 / took.as_secs_f64();
        Ok(vec![rate, best, 100.0 * rate / best])
    }
}

impl BrokerDrain {
    async fn fresh(&self) -> Result<(Broker, Mailbox)> {
        let broker = Broker::start(self.0, "")?;
        let mailbox = Mailbox::create(&broker, QUEUE).await.map_err(Error::from_boxed)?;
        Ok((broker, mailbox))
    }
}

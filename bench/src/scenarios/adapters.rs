//! What the Rust producer costs through each driver, beside a prepared call of the SQL function.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use diesel_async::{AsyncConnection, AsyncPgConnection};
use sea_orm::TransactionTrait;
use sendoff::{Enqueue, NewMessage, Producer};
use sqlx::Connection;

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::QUEUE,
    message::payload,
    run::{Run, Target, Workload},
};

const WAYS: [Figure; 5] = [
    Figure { unit: "SQL, messages/s", decimals: 0 },
    Figure { unit: "tokio-postgres", decimals: 0 },
    Figure { unit: "sqlx", decimals: 0 },
    Figure { unit: "diesel-async", decimals: 0 },
    Figure { unit: "SeaORM", decimals: 0 },
];
const MANY: &str = "select * from sendoff.enqueue_many('{bench}', $1::text[])";

pub(super) struct Adapters {
    name: &'static str,
    title: &'static str,
    per_transaction: usize,
    messages: usize,
}

pub(super) const ONE: Adapters = Adapters {
    name: "adapters",
    title: "one message a transaction through each Rust driver, one client",
    per_transaction: 1,
    messages: 25_000,
};

pub(super) const BULK: Adapters = Adapters {
    name: "adapters-bulk",
    title: "1,000 messages a transaction through each Rust driver, one client",
    per_transaction: 1000,
    messages: 500_000,
};

#[async_trait(?Send)]
impl Scenario for Adapters {
    fn plan(&self) -> Plan {
        let Self { name, title, messages, .. } = *self;
        Plan { name, title, figures: &WAYS, messages, workload: Workload::default() }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let least = WAYS.len() * self.per_transaction;
        ensure!(run.messages >= least, "it needs at least {least} messages");
        let url = &run.database.url;
        let (mut plain, one) = run.producer().await?;
        let many = plain.prepare(MANY).await?;
        let mut tokio_postgres = run.database.connect().await?;
        let mut sqlx = sqlx::PgConnection::connect(url).await?;
        let mut diesel = AsyncPgConnection::establish(url).await?;
        // The other drivers have no pool, so turn off the ping that would cost this one a round trip.
        let mut options = sea_orm::ConnectOptions::new(url);
        options.test_before_acquire(false);
        let sea_orm = sea_orm::Database::connect(options).await?;

        // The drivers take turns, so that a noisy second does not skew only one of them.
        let mut totals = WAYS.map(|_| (0, Duration::ZERO));
        for (turn, first) in (0..run.messages).step_by(self.per_transaction).enumerate() {
            let (way, numbers) =
                (turn % WAYS.len(), first..run.messages.min(first + self.per_transaction));
            let (count, start) = (numbers.len(), Instant::now());
            match way {
                0 => {
                    let tx = plain.transaction().await?;
                    match count {
                        1 => tx.query(&one, &[&payload(first)]).await?,
                        _ => tx.query(&many, &[&numbers.map(payload).collect::<Vec<_>>()]).await?,
                    };
                    tx.commit().await?;
                }
                1 => {
                    let mut tx = tokio_postgres.transaction().await?;
                    enqueue(&mut tx, numbers).await?;
                    tx.commit().await?;
                }
                2 => {
                    let mut tx = sqlx.begin().await?;
                    enqueue(&mut tx, numbers).await?;
                    tx.commit().await?;
                }
                3 => diesel.transaction(async |tx| enqueue(tx, numbers).await).await?,
                _ => {
                    let mut tx = sea_orm.begin().await?;
                    enqueue(&mut tx, numbers).await?;
                    tx.commit().await?;
                }
            }
            totals[way] = (totals[way].0 + count, totals[way].1 + start.elapsed());
        }

        run.drain(Target::Handler).await?;
        Ok(totals.map(|(count, time)| count as f64 / time.as_secs_f64()).into())
    }
}

async fn enqueue(tx: &mut impl Enqueue, numbers: Range<usize>) -> Result<()> {
    let (producer, message) = (Producer::new(), |number| NewMessage::text(QUEUE, payload(number)));
    match numbers.len() {
        1 => drop(producer.enqueue(tx, message(numbers.start)).await?),
        _ => drop(producer.enqueue_many(tx, numbers.map(message)).await?),
    }
    Ok(())
}

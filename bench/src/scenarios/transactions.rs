//! What an enqueue costs the application: transactions that write an order and one message.

use std::time::SystemTime;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::try_join_all;
use tokio::task::JoinSet;
use tokio_postgres::{Client, Statement};

use super::{Figure, Participants, Plan, Scenario};
use crate::{
    message,
    run::{Run, Target, Workload},
};

const ORDERS: &str = "create table orders (
    id bigint primary key, total int not null, placed_at timestamptz not null default now())";

pub(super) const FEW: Transactions = Transactions {
    name: "transactions",
    title: "business transactions with one enqueue, 8 clients",
    clients: 8,
};
pub(super) const MANY: Transactions = Transactions {
    name: "transactions-64",
    title: "business transactions with one enqueue, 64 clients",
    clients: 64,
};

pub(super) struct Transactions {
    name: &'static str,
    title: &'static str,
    clients: usize,
}

#[async_trait(?Send)]
impl Scenario for Transactions {
    fn plan(&self) -> Plan {
        Plan {
            name: self.name,
            title: self.title,
            figures: &[Figure { unit: "transactions/s", decimals: 0 }],
            messages: 24_000,
            workload: Workload::default(),
        }
    }

    fn participants(&self) -> Participants {
        Participants::Everyone
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.client.batch_execute(ORDERS).await?;
        let producers = try_join_all((0..self.clients).map(|_| run.producer())).await?;

        let start = SystemTime::now();
        let mut clients = JoinSet::new();
        for (first, (client, enqueue)) in producers.into_iter().enumerate() {
            clients.spawn(place_orders(
                client,
                enqueue,
                (first..run.messages).step_by(self.clients),
            ));
        }
        clients.join_all().await.into_iter().collect::<Result<()>>()?;
        let rate = run.rate(start, SystemTime::now())?;

        run.drain(Target::Handler).await?;
        Ok(vec![rate])
    }
}

async fn place_orders(
    mut client: Client,
    enqueue: Statement,
    numbers: impl Iterator<Item = usize>,
) -> Result<()> {
    let insert = client.prepare("insert into orders (id, total) values ($1, 4200)").await?;
    for number in numbers {
        let transaction = client.transaction().await?;
        transaction.execute(&insert, &[&(number as i64)]).await?;
        transaction.execute(&enqueue, &[&message::payload(number)]).await?;
        transaction.commit().await?;
    }
    Ok(())
}

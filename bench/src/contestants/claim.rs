//! Reading a queue whose rows are claimed by one statement and settled by another.

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio_postgres::{Client, Statement};

use crate::{
    consumer::{Consumer, Reader},
    run::Run,
    tally::Tally,
};

const READERS: usize = 2;

/// Starts the readers. `claim` gives rows of id and payload, and `settle` takes the ids as `$1`.
pub(super) async fn start(run: &Run<'_>, claim: &str, settle: &str) -> Result<Consumer> {
    let readers = (0..READERS).map(async |_| {
        let client = run.database.connect().await?;
        let (claim, settle) = (client.prepare(claim).await?, client.prepare(settle).await?);
        anyhow::Ok(Claimer { client, claim, settle })
    });
    Ok(Consumer::poll(try_join_all(readers).await?, &run.tally))
}

struct Claimer {
    client: Client,
    claim: Statement,
    settle: Statement,
}

impl Reader for Claimer {
    async fn read(&mut self, tally: &Tally) -> Result<bool> {
        let rows = self.client.query(&self.claim, &[]).await?;
        if rows.is_empty() {
            return Ok(false);
        }
        rows.iter().for_each(|row| tally.handle(row.get::<_, &str>(1).as_bytes()));
        let ids: Vec<i64> = rows.iter().map(|row| row.get(0)).collect();
        self.client.execute(&self.settle, &[&ids]).await?;
        Ok(true)
    }
}

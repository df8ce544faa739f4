//! A database as version 1 of the schema left it.

use anyhow::Result;
use sendoff::Schema;
use sendoff_core::store::Key;
use tokio_postgres::Client;

/// Messages that were sorted together into the first queue.
#[derive(Default)]
pub struct Round<'a> {
    /// The topic of them all.
    pub topic: &'a str,
    /// Their payloads.
    pub payloads: Vec<&'a str>,
    /// Their ordering keys, if any has one. Only a pending message may.
    pub keys: Option<Vec<Option<String>>>,
    /// How many of the first ones are dead.
    pub dead: i32,
    /// How many of the last ones are pending, which only the last round may have. The rest were delivered.
    pub pending: i32,
}

/// Installs version 1, with queues that each have a name and a topic.
pub async fn install(client: &Client, queues: &[(&str, &str)]) -> Result<()> {
    client.batch_execute(&Schema::default().migrations()[0].sql).await?;
    client.batch_execute(include_str!("version_1.sql")).await?;
    let (names, topics): (Vec<_>, Vec<_>) = queues.iter().copied().unzip();
    client.execute("select pg_temp.add_queues($1, $2)", &[&names, &topics]).await?;
    Ok(())
}

/// Stores a round, on the connection that ran [`install`].
pub async fn store(client: &Client, round: &Round<'_>) -> Result<()> {
    let Round { topic, payloads, keys, dead, pending } = round;
    let hash = |key: &Option<String>| key.as_ref().map_or(0, |key| Key::of(key).0.get());
    let hashes = keys.as_ref().map(|keys| keys.iter().map(hash).collect::<Vec<_>>());
    let sql = "select pg_temp.store($1, $2, $3, $4, $5, $6)";
    client.execute(sql, &[topic, payloads, keys, &hashes, dead, pending]).await?;
    Ok(())
}

//! PgQ with its C functions, from Debian's package, which is unpacked and not installed.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::{Context, Result};
use async_trait::async_trait;
use tempfile::TempDir;
use tokio::{process::Command, sync::OnceCell};
use tokio_postgres::{Client, Statement};

use super::{Contestant, NO_WORKER};
use crate::{
    consumer::{Consumer, Reader},
    run::{Run, Target, Workload},
    tally::Tally,
    tools,
};

const EVENTS_PER_TICK: usize = 10_000;
const TICK: &str = "select pgq.ticker('bench')";
/// With no lag allowed, the ticker ticks whenever it is called and there are new events.
const QUEUE: &str = "
    select pgq.create_queue('bench');
    select pgq.set_queue_config('bench', 'ticker_max_lag', '0');
    select pgq.register_consumer('bench', 'reader')";

#[derive(Default)]
pub(super) struct Pgq {
    package: OnceCell<TempDir>,
}

#[async_trait(?Send)]
impl Contestant for Pgq {
    fn name(&self) -> &'static str {
        "pgq"
    }

    fn declines(&self, workload: Workload) -> Option<&'static str> {
        match workload {
            Workload { keys: Some(_), .. } => Some("it keeps no order across a retry"),
            Workload { scheduled: true, .. } => Some("it has no due times"),
            Workload { http, from_idle, .. } => (http || from_idle).then_some(NO_WORKER),
        }
    }

    async fn install(&self, run: &Run) -> Result<()> {
        let version = run.database.version;
        let package = self.package.get_or_try_init(|| fetch(version)).await?.path();
        let schema = package.join(format!("usr/share/postgresql/{version}/contrib/pgq.sql"));
        let libraries = package.join(format!("usr/lib/postgresql/{version}/lib"));
        let libraries = libraries.display().to_string().replace('\'', "''");
        run.client
            .batch_execute(&fs::read_to_string(schema)?.replace("$libdir", &libraries))
            .await?;
        Ok(run.client.batch_execute(QUEUE).await?)
    }

    fn enqueue_one(&self, _: Workload) -> &'static str {
        "select pgq.insert_event('bench', 'bench', $1, null, null, null, null)"
    }

    /// PgQ's way to load in bulk is to write to the table that `pgq.current_event_table` names.
    /// For a database's first queue, which is never rotated here, that is this one.
    fn enqueue_many(&self) -> &'static str {
        "insert into pgq.event_1_0 (ev_time, ev_type, ev_data) select now(), 'bench', unnest($1)"
    }

    async fn after_enqueue(&self, run: &Run, enqueued: usize) -> Result<()> {
        if enqueued.is_multiple_of(EVENTS_PER_TICK) {
            run.client.batch_execute(TICK).await?;
        }
        Ok(())
    }

    async fn start(&self, run: &Run, _: Target) -> Result<Consumer> {
        let client = run.database.connect().await?;
        client.batch_execute(TICK).await?;
        let reader = BatchReader {
            next: client.prepare("select pgq.next_batch('bench', 'reader')").await?,
            events: client
                .prepare("select ev_id, ev_type, ev_data from pgq.get_batch_events($1)")
                .await?,
            finish: client.prepare("select pgq.finish_batch($1)").await?,
            client,
        };
        Ok(Consumer::poll([reader], &run.tally))
    }

    async fn unsettled(&self, run: &Run) -> Result<i64> {
        run.count("select pending_events from pgq.get_consumer_info('bench', 'reader')").await
    }
}

/// Unpacks into a temporary folder, since the server may run as a user who cannot read ours.
async fn fetch(version: i32) -> Result<TempDir> {
    let name = format!("postgresql-{version}-pgq3");
    let folder =
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o755)).tempdir()?;
    tools::output(Command::new("apt-get").args(["download", &name]).current_dir(&folder))
        .await
        .with_context(|| {
            format!("PgQ needs an apt source that has {name}, and `apt-get update`")
        })?;
    let archive = fs::read_dir(&folder)?.next().context("apt-get downloaded nothing")??.path();
    tools::output(Command::new("dpkg-deb").arg("--extract").arg(archive).arg(folder.path()))
        .await?;
    Ok(folder)
}

struct BatchReader {
    client: Client,
    next: Statement,
    events: Statement,
    finish: Statement,
}

impl Reader for BatchReader {
    async fn read(&mut self, tally: &Tally) -> Result<bool> {
        let batch: Option<i64> = self.client.query_one(&self.next, &[]).await?.get(0);
        let Some(batch) = batch else {
            // It ticks only if there are new events.
            return Ok(self.client.query_one(TICK, &[]).await?.get::<_, Option<i64>>(0).is_some());
        };
        for event in self.client.query(&self.events, &[&batch]).await? {
            tally.handle(event.get::<_, &str>(2).as_bytes());
        }
        self.client.execute(&self.finish, &[&batch]).await?;
        Ok(true)
    }
}

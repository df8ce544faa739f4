//! Sendoff with a worker that pulls: `sendoff serve`, and one process of a package in `clients`.

use std::{fs, time::Duration};

use anyhow::Result;
use nix::sys::signal::Signal;
use sendoff_bench::Serve;
use serde_json::json;
use tempfile::TempDir;

use super::{script::Script, sendoff::QUEUE};
use crate::{
    consumer::Consumer,
    run::{Language, Run},
    served::TOKEN,
};

/// The worker's concurrency. The queue allows twice as many claims, because a
/// claim stays open after its handler has returned, until it is settled.
const CONCURRENCY: usize = 5000;

/// A relay process that serves the run's queue to workers.
pub(crate) struct PullRelay {
    pub(crate) url: String,
    serve: Serve,
    _folder: TempDir,
}

impl PullRelay {
    /// Declares the queue, so that it takes the messages that are enqueued before a relay runs.
    pub(super) async fn declare(run: &Run<'_>) -> Result<()> {
        let folder = configure()?;
        let mut apply = sendoff_bench::sendoff(folder.path(), &run.database.url)?;
        crate::tools::output(apply.arg("apply")).await.map(drop)
    }

    pub(crate) async fn start(run: &Run<'_>) -> Result<Self> {
        let folder = configure()?;
        let (serve, address) = Serve::listening(folder.path(), &run.database.url, TOKEN).await?;
        Ok(Self { url: format!("http://{address}"), serve, _folder: folder })
    }

    /// Stops it as a deploy would.
    pub(crate) async fn stop(mut self) -> Result<()> {
        // A worker's last outcomes are durable, and the lane counts them a moment later.
        tokio::time::sleep(Duration::from_secs(1)).await;
        self.serve.signal(Signal::SIGTERM)?;
        self.serve.ended().await.map(drop)
    }
}

fn configure() -> Result<TempDir> {
    let (folder, open) = (tempfile::tempdir()?, 2 * CONCURRENCY);
    let config = format!("[queues.{QUEUE}]\ntopics = '{QUEUE}'\nconcurrency = {open}\npull = {{}}");
    fs::write(folder.path().join("sendoff.toml"), config)?;
    Ok(folder)
}

pub(super) async fn start(run: &Run<'_>, language: Language) -> Result<Consumer> {
    let script = match language {
        Language::Node => Script("sendoff.js"),
        Language::Python => Script("with_sendoff.py"),
    };
    // Fetching can take a while, in which the relay must not get ahead.
    let mut command = script.command(run, "work", json!({ "concurrency": CONCURRENCY })).await?;
    let relay = PullRelay::start(run).await?;
    command.env("SENDOFF_URL", &relay.url).env("SENDOFF_QUEUE", QUEUE);
    let worker = Script::follow(run, command.env("SENDOFF_WORKER_TOKEN", TOKEN)).await?;
    Ok(Consumer::spawn(worker.since, async move |stop| {
        worker.stop_after(stop.cancelled()).await?;
        relay.stop().await
    }))
}

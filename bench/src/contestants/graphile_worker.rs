//! graphile-worker, in a Node process that runs `peers/graphile-worker.js`.

use std::{
    fs,
    path::PathBuf,
    process::Stdio,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    sync::OnceCell,
};

use super::Contestant;
use crate::{
    consumer::{Consumer, POLL_INTERVAL},
    run::{Run, Target, Workload},
    tools,
};

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");
/// graphile-worker needs a newer Node than many systems have, so that comes from npm too.
const NODE_PACKAGE: &str =
    r#"{"dependencies": {"node": "24.24.0"}, "allowScripts": {"node": true}}"#;

#[derive(Default)]
pub(super) struct GraphileWorker {
    node: OnceCell<PathBuf>,
}

impl GraphileWorker {
    async fn script(&self, run: &Run<'_>) -> Result<Command> {
        let mut node = Command::new(self.node.get_or_try_init(fetch).await?);
        node.arg("graphile-worker.js").current_dir(PEERS).kill_on_drop(true);
        node.env("DATABASE_URL", &run.database.url).env("NODE_ENV", "production");
        Ok(node)
    }
}

#[async_trait(?Send)]
impl Contestant for GraphileWorker {
    fn name(&self) -> &'static str {
        "graphile-worker"
    }

    fn most_messages(&self, _: Workload) -> usize {
        200_000
    }

    async fn install(&self, run: &Run) -> Result<()> {
        tools::output(self.script(run).await?.arg("migrate")).await?;
        Ok(())
    }

    fn enqueue_one(&self) -> &'static str {
        "select id from graphile_worker.add_job('bench', $1::json)"
    }

    /// A named queue runs its jobs by `run_at` alone, so those with a key each need their own.
    fn enqueue_many(&self) -> &'static str {
        "select count(*) from graphile_worker.add_jobs(array(
            select ('bench', payload::json, key, case when key is null then $3 else clock_timestamp() end,
                    null, null, null, null)::graphile_worker.job_spec
            from unnest($1, $2) as message (payload, key)))"
    }

    async fn start(&self, run: &Run, target: Target) -> Result<Consumer> {
        let url = match target {
            Target::Handler => None,
            Target::Http(url) => Some(url),
        };
        // A notification wakes an idle worker, but only a poll finds a due job or a freed queue.
        let poll = if run.workload.from_idle { Duration::from_secs(2) } else { POLL_INTERVAL };
        let settings = json!({ "url": url, "pollInterval": poll.as_millis() }).to_string();
        let mut script = self.script(run).await?;
        script.args(["work", &settings]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut node = script.spawn()?;
        let input = node.stdin.take();
        let mut lines = BufReader::new(node.stdout.take().context("no pipe from Node")?).lines();
        let since = time(&lines.next_line().await?.context("graphile-worker did not start")?)?;

        let tally = run.tally.clone();
        Ok(Consumer::spawn(since, async move |stop| {
            tokio::spawn(async move {
                stop.cancelled().await;
                drop(input);
            });
            while let Some(line) = lines.next_line().await? {
                let (number, at) = line.split_once(' ').context("Node printed a stray line")?;
                tally.record(number.parse()?, time(at)?);
            }
            let status = node.wait().await?;
            ensure!(status.success(), "graphile-worker ended with {status}");
            Ok(())
        }))
    }

    async fn unsettled(&self, run: &Run) -> Result<i64> {
        run.count("select count(*) from graphile_worker.jobs").await
    }
}

fn time(micros: &str) -> Result<SystemTime> {
    Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(micros.parse()?))
}

/// Installs the locked packages and Node, and returns Node's path.
async fn fetch() -> Result<PathBuf> {
    const QUIETLY: [&str; 3] = ["--prefer-offline", "--no-audit", "--no-fund"];
    let folder = tools::folder("node")?;
    fs::write(folder.join("package.json"), NODE_PACKAGE)?;
    tools::output(Command::new("npm").arg("install").args(QUIETLY).current_dir(&folder)).await?;
    tools::output(Command::new("npm").arg("ci").args(QUIETLY).current_dir(PEERS)).await?;
    Ok(folder.join("node_modules/node/bin/node"))
}

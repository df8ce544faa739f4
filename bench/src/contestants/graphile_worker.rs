//! graphile-worker, in a Node process.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::json;

use super::{Contestant, NODE_PEERS, script::Script, spread_names};
use crate::{
    consumer::{Consumer, POLL_INTERVAL},
    run::{Run, Target, Workload},
};

const SCRIPT: Script = Script("graphile-worker.js");

pub(super) struct GraphileWorker;

#[async_trait(?Send)]
impl Contestant for GraphileWorker {
    fn name(&self) -> &'static str {
        NODE_PEERS[0]
    }

    fn most_messages(&self, workload: Workload) -> usize {
        match workload {
            Workload { keys: Some(1), .. } => 500,
            Workload { keys: Some(1001..), .. } => 20_000,
            _ => 200_000,
        }
    }

    async fn install(&self, run: &Run) -> Result<()> {
        SCRIPT.migrate(run, json!({})).await
    }

    fn enqueue_one(&self, workload: Workload) -> &'static str {
        match workload.spread {
            true => {
                "select id from graphile_worker.add_job('q' || floor(random() * 1000), $1::json)"
            }
            false => "select id from graphile_worker.add_job('bench', $1::json)",
        }
    }

    /// A named queue orders its jobs only by `run_at`, so each job with a key needs a distinct one.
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
        let poll = match run.workload {
            Workload { from_idle: true, .. } => Duration::from_secs(2),
            Workload { keys: Some(1), .. } => Duration::from_millis(1),
            _ => POLL_INTERVAL,
        };
        let tasks =
            if run.workload.spread { spread_names().collect() } else { vec!["bench".into()] };
        SCRIPT
            .work(run, json!({ "url": url, "pollInterval": poll.as_millis(), "tasks": tasks }))
            .await
    }

    async fn unsettled(&self, run: &Run) -> Result<i64> {
        run.count("select count(*) from graphile_worker.jobs").await
    }
}

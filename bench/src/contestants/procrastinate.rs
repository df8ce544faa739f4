//! Procrastinate, in a Python process. Producers insert straight into its table, as its client does.

use anyhow::Result;
use async_trait::async_trait;
use serde_json::json;

use super::{Contestant, PYTHON_PEERS, script::Script};
use crate::{
    consumer::Consumer,
    run::{Run, Target, Workload},
};

const SCRIPT: Script = Script("with_procrastinate.py");

pub(super) struct Procrastinate;

#[async_trait(?Send)]
impl Contestant for Procrastinate {
    fn name(&self) -> &'static str {
        PYTHON_PEERS[1]
    }

    fn most_messages(&self, _: Workload) -> usize {
        5000
    }

    async fn install(&self, run: &Run) -> Result<()> {
        SCRIPT.migrate(run, json!({})).await
    }

    fn enqueue_one(&self, _: Workload) -> &'static str {
        "insert into procrastinate_jobs (queue_name, task_name, args) values ('default', 'bench', $1::jsonb)"
    }

    fn enqueue_many(&self) -> &'static str {
        "insert into procrastinate_jobs (queue_name, task_name, args)
         select 'default', 'bench', payload::jsonb from unnest($1) as payload"
    }

    async fn start(&self, run: &Run, _: Target) -> Result<Consumer> {
        SCRIPT.work(run, json!({})).await
    }

    async fn unsettled(&self, run: &Run) -> Result<i64> {
        run.count("select count(*) from procrastinate_jobs").await
    }
}

//! PgQueuer, in a Python process. Producers insert straight into its table, which is cheaper than
//! its client.

use anyhow::Result;
use async_trait::async_trait;
use serde_json::json;

use super::{Contestant, PYTHON_PEERS, script::Script};
use crate::{
    consumer::Consumer,
    run::{Run, Target, Workload},
};

const SCRIPT: Script = Script("with_pgqueuer.py");

pub(super) struct PgQueuer;

#[async_trait(?Send)]
impl Contestant for PgQueuer {
    fn name(&self) -> &'static str {
        PYTHON_PEERS[0]
    }

    fn most_messages(&self, _: Workload) -> usize {
        100_000
    }

    async fn install(&self, run: &Run) -> Result<()> {
        SCRIPT.migrate(run, json!({})).await
    }

    fn enqueue_one(&self, _: Workload) -> &'static str {
        "insert into pgqueuer (priority, status, entrypoint, payload)
         values (0, 'queued', 'bench', convert_to($1, 'UTF8'))"
    }

    fn enqueue_many(&self) -> &'static str {
        "insert into pgqueuer (priority, status, entrypoint, payload)
         select 0, 'queued', 'bench', convert_to(payload, 'UTF8') from unnest($1) as payload"
    }

    async fn start(&self, run: &Run, _: Target) -> Result<Consumer> {
        SCRIPT.work(run, json!({})).await
    }

    async fn unsettled(&self, run: &Run) -> Result<i64> {
        run.count("select count(*) from pgqueuer").await
    }
}

//! pg-boss, in a Node process. Producers insert straight into its table, which is cheaper than its
//! client.

use anyhow::Result;
use async_trait::async_trait;
use serde_json::json;

use super::{Contestant, PG_BOSS, POLLS_EACH, script::Script};
use crate::{
    consumer::{Consumer, POLL_INTERVAL},
    run::{Run, Target, Workload},
};

const SCRIPT: Script = Script("pg-boss.js");

pub(super) struct PgBoss;

#[async_trait(?Send)]
impl Contestant for PgBoss {
    fn name(&self) -> &'static str {
        PG_BOSS
    }

    fn declines(&self, workload: Workload) -> Option<&'static str> {
        let Workload { spread, http, from_idle, live, .. } = workload;
        let in_node =
            (http || from_idle && !live).then_some("graphile-worker stands for Node's workers");
        spread.then_some(POLLS_EACH).or(in_node)
    }

    fn most_messages(&self, workload: Workload) -> usize {
        // Each ordered fetch sorts the whole backlog, so a short one is in pg-boss's favour.
        match workload.keys {
            Some(1) => 500,
            Some(_) => 20_000,
            None => 100_000,
        }
    }

    async fn install(&self, run: &Run) -> Result<()> {
        SCRIPT.migrate(run, json!({ "keys": run.workload.keys })).await
    }

    fn enqueue_one(&self, _: Workload) -> &'static str {
        "insert into pgboss.job_common (name, data, policy) values ('bench', $1::jsonb, 'standard')"
    }

    /// A key's jobs are ordered by `created_on`, so each needs a distinct one.
    fn enqueue_many(&self) -> &'static str {
        "insert into pgboss.job_common (name, data, singleton_key, policy, start_after, created_on, group_id)
         select 'bench', payload::jsonb, key, case when key is null then 'standard' else 'key_strict_fifo' end,
            coalesce($3, now()), clock_timestamp(), tenant
         from unnest($1, $2, $4) as message (payload, key, tenant)"
    }

    async fn start(&self, run: &Run, _: Target) -> Result<Consumer> {
        // At a trickle it rests as long as its own workers do, which is cheapest for it.
        let poll = if run.workload.from_idle { 500 } else { POLL_INTERVAL.as_millis() };
        let keys = run.workload.keys;
        let limit = run.workload.tenant_concurrency;
        SCRIPT
            .work(run, json!({ "keys": keys, "pollInterval": poll, "groupConcurrency": limit }))
            .await
    }

    async fn unsettled(&self, run: &Run) -> Result<i64> {
        run.count("select count(*) from pgboss.job where name = 'bench'").await
    }
}

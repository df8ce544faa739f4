//! The usual outbox: a state column with a partial index, claimed with `skip locked`.

use anyhow::Result;
use async_trait::async_trait;

use super::{Contestant, NO_WORKER, claim};
use crate::{
    consumer::Consumer,
    run::{Run, Target, Workload},
};

const SCHEMA: &str = "
    create table outbox (
        id bigint generated always as identity primary key,
        topic text not null,
        payload text not null,
        state text not null default 'pending',
        created_at timestamptz not null default now(),
        claimed_at timestamptz
    );
    create index on outbox (id) where state = 'pending'";
const CLAIM: &str = "
    update outbox set state = 'claimed', claimed_at = now()
    where id = any(array(
        select id from outbox where state = 'pending' order by id limit 1000 for update skip locked))
    returning id, payload, topic";
const SETTLE: &str = "update outbox set state = 'delivered' where id = any($1)";

pub(super) struct Outbox;

#[async_trait(?Send)]
impl Contestant for Outbox {
    fn name(&self) -> &'static str {
        "outbox"
    }

    fn declines(&self, workload: Workload) -> Option<&'static str> {
        match workload {
            Workload { keys: Some(_), .. } => Some("it keeps no order"),
            Workload { scheduled: true, .. } => Some("it has no due times"),
            Workload { http, from_idle, .. } => (http || from_idle).then_some(NO_WORKER),
        }
    }

    fn most_messages(&self, _: Workload) -> usize {
        200_000
    }

    async fn install(&self, run: &Run) -> Result<()> {
        Ok(run.client.batch_execute(SCHEMA).await?)
    }

    fn enqueue_one(&self, _: Workload) -> &'static str {
        "insert into outbox (topic, payload) values ('bench', $1)"
    }

    fn enqueue_many(&self) -> &'static str {
        "insert into outbox (topic, payload) select 'bench', unnest($1)"
    }

    async fn start(&self, run: &Run, _: Target) -> Result<Consumer> {
        claim::start(run, CLAIM, SETTLE).await
    }

    async fn unsettled(&self, run: &Run) -> Result<i64> {
        run.count("select count(*) from outbox where state <> 'delivered'").await
    }
}

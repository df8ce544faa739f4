//! One Cloud Tasks queue: creating tasks through the API, and dispatching a backlog of them.

use std::{net::Ipv4Addr, time::Instant};

use anyhow::Result;
use async_trait::async_trait;
use base64::prelude::*;
use futures_util::future::try_join_all;
use sendoff::{
    Relay,
    access::{Role, Tokens},
    destinations::http::{Guard, Options, Trust},
    operate::Actor,
};
use sendoff_cloud_tasks::CloudTasks;
use sendoff_destinations::http::Method;
use serde_json::json;
use tokio::{net::TcpListener, task::JoinSet};

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{self as contestant, database},
    message::payload,
    receiver::Receiver,
    run::{Run, Workload},
    served::{Caller, TOKEN},
};

const QUEUE: &str = "projects/bench/locations/here/queues/bench";
const CLIENTS: usize = 8;

pub(super) struct Tasks;

#[async_trait(?Send)]
impl Scenario for Tasks {
    fn plan(&self) -> Plan {
        Plan {
            name: "cloud-tasks",
            title: "one Cloud Tasks queue, to an HTTP receiver",
            figures: &[
                Figure { unit: "dispatched/s", decimals: 0 },
                Figure { unit: "CreateTask/s", decimals: 0 },
            ],
            messages: 200_000,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (database, receiver) = (database(run)?, Receiver::start(run.tally.clone())?);
        let actor = Actor { name: "bench".into(), reason: None };
        database.delete_queue(contestant::QUEUE, false, &actor).await?;
        let host = receiver.url.trim_start_matches("http://").trim_end_matches('/');
        let options = Options { guard: Some(Guard::new([host.parse()?])), ..Options::default() };
        let tasks = CloudTasks::new(&database, options, &mut Trust::default())?;

        let (api, _server) = serve(&tasks).await?;
        let (queue, its_tasks) = (format!("/v2/{QUEUE}"), format!("/v2/{QUEUE}/tasks"));
        // Use a rate too high to matter, and the concurrency of the `http` scenario.
        let limits = json!({ "maxDispatchesPerSecond": 1e9, "maxConcurrentDispatches": 64 });
        api.call(Method::PATCH, &queue, json!({ "rateLimits": limits }).to_string()).await?;
        let (through_api, start) = (run.messages.div_ceil(10), Instant::now());
        let client = async |first| {
            for number in (first..through_api).step_by(CLIENTS) {
                let (url, body) = (&receiver.url, BASE64_STANDARD.encode(payload(number)));
                let headers = json!({ "content-type": "application/json" });
                let task =
                    json!({ "httpRequest": { "url": url, "headers": headers, "body": body } });
                api.call(Method::POST, &its_tasks, json!({ "task": task }).to_string()).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..CLIENTS).map(client)).await?;
        let created = through_api as f64 / start.elapsed().as_secs_f64();

        let sql = r#"select count(sendoff.create_task($1, $2, body, headers => '{"content-type": "application/json"}'))
            from unnest($3::text[]) body"#;
        for first in (through_api..run.messages).step_by(1000) {
            let bodies: Vec<_> = (first..run.messages.min(first + 1000)).map(payload).collect();
            run.client.execute(sql, &[&QUEUE, &receiver.url, &bodies]).await?;
        }
        run.vacuum().await?;
        let relay = contestant::start(tasks.dispatch_on(Relay::builder(&database)))?;
        Ok(vec![run.time(relay).await?, created])
    }
}

/// Serves the API on loopback until the returned `JoinSet` is dropped.
async fn serve(tasks: &CloudTasks) -> Result<(Caller, JoinSet<std::io::Result<()>>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let (caller, mut server) = (Caller::new(&listener.local_addr()?.to_string())?, JoinSet::new());
    let tokens = Tokens::default().with("bench", Role::Operator, TOKEN.parse()?)?;
    server.spawn(axum::serve(listener, tasks.router(tokens)).into_future());
    Ok((caller, server))
}

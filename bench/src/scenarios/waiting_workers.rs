//! What workers cost the database while nothing arrives.

use std::{fs, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use base64::prelude::*;
use bytes::Bytes;
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Figure, Plan, Scenario};
use crate::{
    consumer::Consumer,
    contestants::{pulling::PullRelay, sendoff::QUEUE},
    run::{Language, Run, Workload},
    served::TOKEN,
    tally::Tally,
    usage::Usage,
};

/// A thousand workers wait 30 s in each call, as the packages do. A smaller run is shorter.
const WAIT_FOR_EACH: Duration = Duration::from_millis(30);
/// Long enough for a relay, or the first calls, to settle down.
const SETTLE: Duration = Duration::from_secs(5);

pub(super) struct WaitingWorkers;

#[async_trait(?Send)]
impl Scenario for WaitingWorkers {
    fn plan(&self) -> Plan {
        Plan {
            name: "waiting-workers",
            title: "an idle database, with no workers and with waiting ones (lower is better)",
            figures: &[
                Figure { unit: "statements/s, none", decimals: 1 },
                Figure { unit: "statements/s, waiting", decimals: 1 },
                Figure { unit: "database ms/s, none", decimals: 2 },
                Figure { unit: "database ms/s, waiting", decimals: 2 },
            ],
            messages: 1000,
            // The queue is the same in either language.
            workload: Workload { worker: Some(Language::Python), ..Workload::default() },
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let wait = WAIT_FOR_EACH * run.messages.min(1000) as u32;
        run.database.set_for_new_sessions(&["log_statement = 'all'"]).await?;
        let relay = PullRelay::start(run).await?;
        let none = load(run, wait).await?;

        let client = Client::builder(TokioExecutor::new()).build_http();
        let api = Api { url: format!("{}/api/v1", relay.url), client };
        let (count, tally) = (run.messages, run.tally.clone());
        let workers = Consumer::spawn(std::time::SystemTime::now(), async move |_| {
            try_join_all((0..count).map(|_| take_one(&api, wait, &tally))).await?;
            relay.stop().await
        });
        let waiting = load(run, wait).await?;

        // Each worker takes one message, which shows that all of them were waiting.
        run.enqueue(run.batches(None)).await?;
        run.finish(workers).await?;
        Ok(vec![none.0, waiting.0, none.1, waiting.1])
    }
}

/// The statements and the milliseconds of processor time in each second of this period.
async fn load(run: &Run<'_>, period: Duration) -> Result<(f64, f64)> {
    let server = run.database.server.as_ref().context("this needs the private server")?;
    let statements = || {
        let log = fs::read_to_string(server.dir().join("postgres.log"))?;
        let count = log.matches("LOG:  statement: ").chain(log.matches("LOG:  execute ")).count();
        ensure!(count > 0, "the server has logged no statement");
        Ok(count as f64)
    };
    sleep(SETTLE.min(period)).await;
    let before = (statements()?, Usage::read(run).await?);
    sleep(period).await;
    let millis = Usage::read(run).await?.since(&before.1).micros / 1000.0;
    Ok(((statements()? - before.0) / period.as_secs_f64(), millis / period.as_secs_f64()))
}

async fn take_one(api: &Api, wait: Duration, tally: &Arc<Tally>) -> Result<()> {
    let (path, wait) = (format!("/queues/{QUEUE}/claim"), format!("{}ms", wait.as_millis()));
    loop {
        let claim = &api.post(&path, json!({ "wait": wait })).await?["claims"][0];
        if let Some(payload) = claim["message"]["payload"].as_str() {
            tally.handle(&BASE64_STANDARD.decode(payload)?);
            let claims = json!({ "claims": [{ "token": claim["token"], "outcome": "delivered" }] });
            return api.post("/claims/settle", claims).await.map(drop);
        }
    }
}

struct Api {
    url: String,
    client: Client<HttpConnector, Full<Bytes>>,
}

impl Api {
    async fn post(&self, path: &str, body: Value) -> Result<Value> {
        let request = hyper::Request::post(format!("{}{path}", self.url))
            .header("authorization", format!("Bearer {TOKEN}"))
            .body(body.to_string().into())?;
        let (head, body) = self.client.request(request).await?.into_parts();
        let answer = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        ensure!(head.status == 200, "{path} answered {}: {answer}", head.status);
        Ok(answer)
    }
}

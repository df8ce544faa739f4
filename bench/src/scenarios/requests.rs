//! What it costs an HTTP drain to fill placeholders in its URL, or to keep and pass on its replies.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use sendoff::{
    DeliveredPayload, Relay,
    destinations::http::{Http, Options, Trust},
};

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{database, queue, start},
    receiver::{ECHO, Receiver},
    run::{Run, Workload},
};

const FIGURES: &[Figure] = &[
    Figure { unit: "plain /s", decimals: 0 },
    Figure::RATE,
    Figure { unit: "ratio", decimals: 2 },
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Requests {
    Placeholders,
    KeptReplies,
    PassedReplies,
}

#[async_trait(?Send)]
impl Scenario for Requests {
    fn plan(&self) -> Plan {
        let (name, title) = match self {
            Self::Placeholders => ("placeholders", "drain to a URL with three placeholders"),
            Self::KeptReplies => ("kept-replies", "drain over HTTP, keeping each reply"),
            Self::PassedReplies => ("passed-replies", "drain over HTTP, passing on each reply"),
        };
        let workload = Workload { http: true, ..Workload::default() };
        Plan { name, title, figures: FIGURES, messages: 200_000, workload }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let rate = self.drain(run, false).await?;
        let plain = self.drain(&run.again(run.workload).await?, true).await?;
        Ok(vec![plain, rate, rate / plain])
    }
}

impl Requests {
    /// Drains a backlog with the feature or, if `plain`, to the same receiver without it.
    async fn drain(self, run: &Run<'_>, plain: bool) -> Result<f64> {
        run.enqueue(run.batches(None)).await?;
        let receiver = Receiver::start(run.tally.clone())?;
        let path = match self {
            Self::Placeholders if plain => "",
            Self::Placeholders => "customers/{payload.customer}/orders/{payload.n}?request={id}",
            _ => ECHO,
        };
        let keeps = !plain && self != Self::Placeholders;
        let options =
            Options { keep_reply: if keeps { 16 << 10 } else { 0 }, ..Options::default() };
        let url = format!("{}{path}", receiver.url).parse()?;
        let http = Http::with_template(&url, &options, &mut Trust::default())?;
        let queue = match self {
            Self::PassedReplies if plain => queue().delivered_topic("next"),
            Self::PassedReplies => {
                queue().delivered_topic("next").delivered_payload(DeliveredPayload::Both)
            }
            _ => queue(),
        };
        run.vacuum().await?;
        let rate = run.time(start(Relay::builder(&database(run)?).deliver(queue, http))?).await?;
        let kept = run.count("select count(*) from sendoff.kept_replies").await?;
        ensure!(kept as usize == if keeps { run.messages } else { 0 }, "{kept} replies were kept");
        Ok(rate)
    }
}

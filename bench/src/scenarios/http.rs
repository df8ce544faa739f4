//! Emptying a backlog into an HTTP receiver, a request for each message.

use anyhow::Result;
use async_trait::async_trait;
use sendoff::{
    Relay,
    destinations::http::{self, Options, Trust},
};

use super::{Figure, Participants, Plan, Scenario};
use crate::{
    contestants::sendoff::{database, queue, start},
    receiver::Receiver,
    run::{Run, Target, Workload},
};

pub(super) struct Http;

#[async_trait(?Send)]
impl Scenario for Http {
    fn plan(&self) -> Plan {
        Plan {
            name: "http",
            title: "drain to an HTTP receiver",
            figures: &[Figure::RATE],
            messages: 200_000,
            workload: Workload { http: true, ..Workload::default() },
        }
    }

    fn participants(&self) -> Participants {
        Participants::Everyone
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.enqueue(run.batches(None)).await?;
        let receiver = Receiver::start(run.tally.clone())?;
        Ok(vec![run.drain(Target::Http(receiver.url.clone())).await?])
    }
}

/// The same over TLS and HTTP/2.
pub(super) struct Http2;

#[async_trait(?Send)]
impl Scenario for Http2 {
    fn plan(&self) -> Plan {
        Plan { name: "http2", title: "drain over TLS and HTTP/2", ..Http.plan() }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.enqueue(run.batches(None)).await?;
        let (receiver, certificate) = Receiver::secure(run.tally.clone())?;
        let options = Options { ca_file: Some(certificate.path().into()), ..Options::default() };
        let http = http::Http::new(&receiver.url.parse()?, &options, &mut Trust::default())?;
        run.vacuum().await?;
        Ok(vec![run.time(start(Relay::builder(&database(run)?).deliver(queue(), http))?).await?])
    }
}

//! Reads a request at the receiver, and gives it to the part of the ledger that checks its kind.

use anyhow::{Context, Result, bail, ensure};
use hyper::http::request::Parts;
use sendoff::jiff::Timestamp;
use standardwebhooks::Webhook;

use crate::{
    config::secret,
    ledger::{Arrival, Ledger, ticks::Run, timing::Timing},
    message::{BURST_TOPIC, CUSTOMERS, Message, QUEUES, TIMED, Topic, now_micros},
    relays::Relay,
    world::World,
};

/// What the receiver needs in order to answer a request.
pub(crate) struct Checked {
    pub(crate) tenant: Option<String>,
    pub(crate) is_refused: bool,
    /// Tells the ledger that the answer is a success.
    pub(crate) accept: Box<dyn FnOnce(&mut Ledger) + Send>,
}

struct Request<'a> {
    world: &'a World,
    head: &'a Parts,
    body: &'a [u8],
}

pub(crate) fn check(world: &World, head: &Parts, body: &[u8]) -> Result<Checked> {
    let request = Request { world, head, body };
    match head.uri.path().split('/').collect::<Vec<_>>()[..] {
        ["", "relays", relay, revision] => request.check_queued(relay.parse()?, revision.parse()?),
        ["", "endpoints", endpoint, revision] => {
            request.check_webhook(endpoint.parse()?, revision.parse()?)
        }
        _ => bail!("a request came to {}", head.uri),
    }
}

impl Request<'_> {
    /// Checks a request from a queue with a URL in the relay's file.
    fn check_queued(&self, relay: usize, revision: usize) -> Result<Checked> {
        let may_be_late = self.world.relay(relay).context("an unknown relay")?.may_be_late();
        let (timing, path) = (Timing { at: now_micros(), may_be_late }, self.head.uri.path());
        self.world.ledger().files.check(relay, revision, timing)?;
        ensure!(
            self.is_signed_with(&secret(path)),
            "a request to {path} lacks that file's signature"
        );

        let (name, tenant) =
            (self.header("sendoff-queue")?, self.header("sendoff-tenant").ok().map(String::from));
        let queue = QUEUES.iter().position(|&queue| queue == name).context("an unknown queue")?;
        if queue == TIMED {
            self.check_timed()?;
            return Ok(Checked { tenant, is_refused: false, accept: Box::new(|_| {}) });
        }
        let (message, sequence) = (&self.message()?, self.header("sendoff-sequence")?.parse()?);
        let number = message.number;
        ensure!(tenant == message.tenant, "message {number} came for the tenant {tenant:?}");
        self.world.ledger().arrive(&Arrival { message, queue, sequence, timing })?;
        let accept = Box::new(move |ledger: &mut Ledger| ledger.accept(number, queue));
        Ok(Checked { tenant, is_refused: message.topic == Topic::Expiring, accept })
    }

    fn check_timed(&self) -> Result<()> {
        let (id, mut ledger) = (self.header("webhook-id")?, self.world.ledger());
        if self.header("sendoff-topic")? == BURST_TOPIC {
            ledger.count_event("burst sent");
            return ledger.bursts.arrive(id, serde_json::from_slice(self.body)?);
        }
        let time = |name| anyhow::Ok(self.header(name)?.parse::<Timestamp>()?.as_microsecond());
        let run = Run { id: id.into(), created_at: time("sendoff-created-at")? };
        ledger.count_event("tick sent");
        ledger.ticks.arrive(
            self.header("sendoff-meta-schedule")?,
            time("sendoff-meta-scheduled-for")?,
            run,
        )
    }

    fn check_webhook(&self, endpoint: usize, revision: usize) -> Result<Checked> {
        // Nothing in such a request says which relay sent it.
        let may_be_late = self.world.relays.iter().any(Relay::may_be_late);
        let (message, timing) = (&self.message()?, Timing { at: now_micros(), may_be_late });
        let sequence = match message.key {
            Some(_) => self.header("sendoff-sequence")?.parse()?,
            None => 0,
        };
        let (arrival, mut ledger) =
            (Arrival { message, queue: CUSTOMERS, sequence, timing }, self.world.ledger());
        ledger.arrive(&arrival)?;
        ledger.count_event("webhook sent");
        let is_refused = ledger
            .endpoints
            .arrive((endpoint, revision), &arrival, |it| self.is_signed_with(it))?;
        let number = message.number;
        let accept = Box::new(move |ledger: &mut Ledger| {
            ledger.accept(number, CUSTOMERS);
            ledger.endpoints.accept(endpoint, number);
        });
        Ok(Checked { tenant: message.tenant.clone(), is_refused, accept })
    }

    fn header(&self, name: &'static str) -> Result<&str> {
        self.head.headers.get(name).context(name)?.to_str().context(name)
    }

    fn message(&self) -> Result<Message> {
        serde_json::from_slice(self.body).context("a payload arrived altered")
    }

    fn is_signed_with(&self, secret: &str) -> bool {
        Webhook::new(secret).is_ok_and(|it| it.verify(self.body, &self.head.headers).is_ok())
    }
}

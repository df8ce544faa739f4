//! A broker's client as a [`Destination`]: connecting, the deadline, and giving up safely.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};
use std::time::Duration;

use async_trait::async_trait;
use sendoff_core::{Delivery, Destination, Outcome};
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    Line, Parcel,
    link::{Links, Open},
};

/// A call answers this much before the relay would drop it, so that the messages which have their
/// answers keep them.
const MARGIN: Duration = Duration::from_millis(100);

/// Where a broker is, and how to log in. Equal ones share their connections.
pub(crate) trait Server: PartialEq + Send + Sync + 'static {
    type Connection: Send + Sync + 'static;

    /// The client keeps what it has been handed, even once the call is dropped.
    const BUFFERS: bool = true;

    /// How many connections large batches are dealt round.
    const STRIPES: usize = 1;

    /// Opens a connection that sends nothing after `line` is cut, and never reopens by itself.
    fn connect(&self, line: &Line)
    -> impl Future<Output = Result<Self::Connection, String>> + Send;
}

type Connection<P> = <<P as Publisher>::Server as Server>::Connection;

/// How one queue's messages are put to a broker.
pub(crate) trait Publisher: Send + Sync + 'static {
    type Server: Server;

    const MAX_BATCH: usize = 512;

    /// Sends the parcels, and notes on each how far it has got. An error is for those with no
    /// answer, and ends the connection.
    fn publish(
        &self,
        connection: &Connection<Self>,
        parcels: &mut [Parcel<'_>],
    ) -> impl Future<Output = Result<(), String>> + Send;

    /// What can be checked beyond connecting, without sending a message.
    fn check(&self, _: &Connection<Self>) -> impl Future<Output = Result<(), String>> + Send {
        async { Ok(()) }
    }
}

pub(super) struct Broker<P: Publisher> {
    links: Arc<Links<P::Server>>,
    publisher: P,
    /// Its last call was given up. Until one is answered it uses the second link, so that a queue
    /// whose messages are never answered does not keep cutting the other queues' connection.
    troubled: AtomicBool,
}

/// Cuts a connection that a call leaves messages on. They would otherwise go out later, perhaps
/// after newer ones of their keys have been sent by another relay or over another connection.
struct Unanswered<'a> {
    line: Option<&'a Line>,
    troubled: &'a AtomicBool,
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if let Some(line) = self.line.filter(|line| !line.is_cut()) {
            self.troubled.store(true, Relaxed);
            line.cut("the connection was closed, since an earlier send on it had no answer");
        }
    }
}

impl<P: Publisher> Broker<P> {
    pub(super) fn new(links: Arc<Links<P::Server>>, publisher: P) -> Self {
        Self { links, publisher, troubled: false.into() }
    }

    async fn open(&self, hold: bool, messages: usize) -> Result<Arc<Open<P::Server>>, String> {
        let open = self.links.open(hold, self.troubled.load(Relaxed), messages).await;
        open.map_err(|why| format!("cannot connect: {why}"))
    }

    async fn deliver(&self, parcels: &mut [Parcel<'_>], limit: Duration) -> Result<(), String> {
        let deadline = Instant::now() + limit - MARGIN.min(limit / 20);
        let open = timeout(limit / 2, self.open(parcels[0].delivery.hold, parcels.len())).await;
        let open = open.map_err(|_| format!("cannot connect: no answer in {:?}", limit / 2))??;
        let line = Some(&*open.line).filter(|_| P::Server::BUFFERS);
        let mut unanswered = Unanswered { line, troubled: &self.troubled };
        let ended = tokio::select! {
            biased;
            ended = self.publisher.publish(&open.connection, parcels) => ended,
            why = open.line.ended() => Err(why),
            () = sleep_until(deadline) => {
                return Err(open.line.with_remark(format!("no answer within the timeout of {limit:?}")));
            }
        };
        unanswered.line = None;
        match &ended {
            Ok(()) => self.troubled.store(false, Relaxed),
            Err(why) => open.line.cut(why),
        }
        ended
    }
}

#[async_trait]
impl<P: Publisher> Destination for Broker<P> {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        let mut parcels: Vec<_> = batch.iter().map(Parcel::new).collect();
        let Some(first) = batch.first() else { return Vec::new() };
        let ended = self.deliver(&mut parcels, first.timeout).await;
        let why = ended.err().unwrap_or_else(|| "the broker gave no answer for it".into());
        parcels.into_iter().map(|parcel| parcel.outcome(&why)).collect()
    }

    fn max_batch(&self) -> usize {
        P::MAX_BATCH
    }

    async fn check(&self) -> Result<(), String> {
        let checked = async { self.publisher.check(&self.open(false, 0).await?.connection).await };
        checked.await.map_err(|why| crate::text::clean(&why))
    }
}

//! The connections of all a target's pools.
//!
//! A pool normally keeps to its own connections. When the server has no more to give, the pools
//! share those that they have, which is why this is not a library's pool.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sendoff_core::lock;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{ConnectError, Generation, Planning, Session, Target};
use crate::{
    Error,
    pool::{PATIENCE, within},
};

/// The bounds of the wait before a server that has refused a connection is asked again.
const MIN_RETRY: Duration = Duration::from_millis(100);
const MAX_RETRY: Duration = Duration::from_secs(10);
/// A relay listens only if the pools can have this many connections besides.
const NEEDED_BEFORE_LISTENING: usize = 3;
const WARN_INTERVAL: Duration = Duration::from_mins(10);

/// What a pool's connections are set up for. Its address identifies the pool.
pub(crate) struct Purpose {
    pub(crate) application_name: Box<str>,
    pub(crate) planning: Planning,
    /// The pool delivers messages. In a shortage the other pools together leave it one connection.
    pub(crate) delivers: bool,
}

#[derive(Default)]
pub(crate) struct Connections {
    state: Mutex<State>,
    /// In a shortage callers wait here in order, by [`Purpose::delivers`].
    queues: [tokio::sync::Mutex<()>; 2],
    /// A connection has become idle, or has been closed.
    freed: Notify,
    /// The pools need the connection that a relay listens on.
    starved: Notify,
}

#[derive(Default)]
struct State {
    /// The most recently used is last.
    idle: Vec<Connection>,
    /// The connections in use, by [`Purpose::delivers`].
    busy: [usize; 2],
    /// The connections that the server has been asked for, and may yet refuse.
    opening: usize,
    shortage: Option<Shortage>,
    warned_at: Option<Instant>,
}

/// The server refused the last connection that it was asked for.
struct Shortage {
    retry_at: Instant,
    wait: Duration,
}

pub(crate) struct Connection {
    pub(crate) session: Session,
    pub(crate) generation: Generation,
    purpose: Arc<Purpose>,
}

/// Counts a connection as opening or busy, until it is dropped.
pub(crate) struct Busy<'a> {
    connections: &'a Connections,
    delivers: bool,
    is_open: bool,
    finished: Option<Connection>,
}

impl Busy<'_> {
    /// Keeps the connection for the next statement.
    pub(crate) fn finish(mut self, connection: Connection) {
        self.finished = Some(connection);
    }

    /// The server has given the connection, which ends any shortage.
    fn opened(&mut self) {
        let mut state = lock(&self.connections.state);
        state.opening -= 1;
        state.busy[usize::from(self.delivers)] += 1;
        (self.is_open, state.shortage) = (true, None);
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.connections.state);
        *state.count(self.is_open, self.delivers) -= 1;
        state.idle.extend(self.finished.take());
        drop(state);
        self.connections.freed.notify_waiters();
    }
}

impl Connections {
    /// A connection that is set up for `purpose`. If it is dropped it closes at once, which ends
    /// its statement and any transaction that it has open.
    pub(crate) async fn get(
        &self,
        target: &Target,
        purpose: &Arc<Purpose>,
    ) -> Result<(Connection, Busy<'_>), Error> {
        loop {
            let (idle, mut busy) = self.take(purpose).await;
            // Boxed, or every statement's future would have room for a TLS handshake.
            let got = match idle {
                Some(idle) if Arc::ptr_eq(&idle.purpose, purpose) => Ok(idle),
                Some(idle) => Box::pin(idle.change_purpose(purpose)).await,
                None => {
                    Box::pin(Connection::open(target, purpose)).await.inspect(|_| busy.opened())
                }
            };
            match got {
                Err(error @ Error::Connect(ConnectError::Full { .. })) => {
                    drop(busy);
                    if self.refused(target) == 0 {
                        return Err(error);
                    }
                }
                got => return Ok((got?, busy)),
            }
        }
    }

    /// Closes the idle connections of a pool that has been dropped.
    pub(crate) fn close(&self, purpose: &Arc<Purpose>) {
        lock(&self.state).idle.retain(|idle| !Arc::ptr_eq(&idle.purpose, purpose));
        self.freed.notify_waiters();
    }

    /// Completes when a relay should close the connection that it listens on.
    pub(crate) async fn starved(&self) {
        self.starved.notified().await;
    }

    /// Waits for an idle connection, or with `None` for the caller's turn to open one.
    async fn take(&self, purpose: &Arc<Purpose>) -> (Option<Connection>, Busy<'_>) {
        let delivers = purpose.delivers;
        let short = lock(&self.state).shortage.is_some();
        let _turn =
            if short { Some(self.queues[usize::from(delivers)].lock().await) } else { None };
        loop {
            let freed = self.freed.notified();
            let taken = lock(&self.state).take(purpose);
            match taken {
                Ok(idle) => {
                    let is_open = idle.is_some();
                    return (idle, Busy { connections: self, delivers, is_open, finished: None });
                }
                Err(retry_at) => _ = timeout_at(retry_at, freed).await,
            }
        }
    }

    /// Records a refusal, and returns how many connections there are, or may soon be, to share.
    fn refused(&self, target: &Target) -> usize {
        let mut state = lock(&self.state);
        let (now, open) = (Instant::now(), state.open() + state.opening);
        state.shortage.get_or_insert(Shortage { retry_at: now + MIN_RETRY, wait: MIN_RETRY });
        let warns = open > 0 && state.warned_at.is_none_or(|at| now - at > WARN_INTERVAL);
        state.warned_at = if warns { Some(now) } else { state.warned_at };
        drop(state);
        if warns {
            tracing::warn!(
                "{target} has no more connections free, so this process shares those that it has, \
                 which is slower: raise max_connections or the role's connection limit"
            );
        }
        if open < NEEDED_BEFORE_LISTENING {
            self.starved.notify_waiters();
        }
        open
    }
}

impl State {
    fn open(&self) -> usize {
        self.idle.len() + self.busy.iter().sum::<usize>()
    }

    fn count(&mut self, is_open: bool, delivers: bool) -> &mut usize {
        if is_open { &mut self.busy[usize::from(delivers)] } else { &mut self.opening }
    }

    /// As [`Connections::take`]. If the caller must wait, the error says until when at the latest.
    fn take(&mut self, purpose: &Arc<Purpose>) -> Result<Option<Connection>, Instant> {
        self.idle.retain(Connection::is_usable);
        let open = self.open();
        let mut found = self.idle.iter().rposition(|idle| Arc::ptr_eq(&idle.purpose, purpose));
        if let Some(shortage) = self.shortage.as_mut().filter(|_| open + self.opening > 0) {
            let (now, allowed) =
                (Instant::now(), purpose.delivers || self.busy[0] < open.max(2) - 1);
            found = found.filter(|_| allowed);
            if found.is_none() && now >= shortage.retry_at {
                shortage.wait = (shortage.wait * 2).min(MAX_RETRY);
                shortage.retry_at = now + shortage.wait;
            } else if found.is_none() {
                let any = self.idle.len().checked_sub(1).filter(|_| allowed);
                found = Some(any.ok_or(shortage.retry_at)?);
            }
        }
        *self.count(found.is_some(), purpose.delivers) += 1;
        Ok(found.map(|at| self.idle.remove(at)))
    }
}

impl Connection {
    async fn open(target: &Target, purpose: &Arc<Purpose>) -> Result<Self, Error> {
        let generation = target.generation();
        let open = Session::open(target, &purpose.application_name, purpose.planning);
        Ok(Self { session: open.await?, generation, purpose: purpose.clone() })
    }

    async fn change_purpose(mut self, purpose: &Arc<Purpose>) -> Result<Self, Error> {
        within(PATIENCE, self.session.set_up(&purpose.application_name, purpose.planning)).await?;
        Ok(Self { purpose: purpose.clone(), ..self })
    }

    fn is_usable(&self) -> bool {
        !self.generation.is_retired() && !self.session.client.is_closed()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn asking_for_a_third_connection_does_not_let_readers_have_both_of_two() {
        let target = Target::parse(&sendoff_devdb::testing::shared().url()).unwrap();
        let connections = &target.connections;
        let [reading, delivering, leasing] = [false, true, true].map(|delivers| {
            let (application_name, planning) = ("test".into(), Planning::EachTime);
            Arc::new(Purpose { application_name, planning, delivers })
        });
        let _slow_read = connections.get(&target, &reading).await.unwrap();
        let (connection, busy) = connections.get(&target, &delivering).await.unwrap();
        busy.finish(connection);
        lock(&connections.state).shortage =
            Some(Shortage { retry_at: Instant::now(), wait: MAX_RETRY });

        let (third, _opening) = connections.take(&leasing).await;
        assert!(third.is_none());
        assert!(connections.take(&reading).now_or_never().is_none());
        assert!(connections.take(&delivering).await.0.is_some());
    }
}

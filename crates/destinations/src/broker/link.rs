//! A connection that is opened when it is first needed, and again after it has ended.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use super::{Server, line::Held};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A batch of this many messages moves on to the next connection, where there are several.
const LARGE: usize = 64;
/// One of those is not used again after this long.
const IDLE: Duration = Duration::from_secs(10);

/// One server's connections. Cutting one leaves all that is on it unknown, so queues that hold such
/// messages are apart from the others, and each side has a second for queues that are in trouble.
pub(super) struct Links<S: Server> {
    pub(super) server: Arc<S>,
    attempts: Mutex<[[Stripes<S>; 2]; 2]>,
}

/// The connection in use, and those that large batches go round.
struct Stripes<S: Server> {
    current: Option<Attempt<S>>,
    /// Each with when it was last used.
    others: VecDeque<(Attempt<S>, Instant)>,
}

impl<S: Server> Default for Stripes<S> {
    fn default() -> Self {
        Self { current: None, others: VecDeque::new() }
    }
}

impl<S: Server> Stripes<S> {
    fn move_on(&mut self) {
        self.others.extend(self.current.take().map(|attempt| (attempt, Instant::now())));
        // A network may have dropped an idle connection without a word.
        self.others.retain(|(_, used)| used.elapsed() < IDLE);
        if self.others.len() == S::STRIPES {
            self.current = self.others.pop_front().map(|(attempt, _)| attempt);
        }
    }
}

/// Everyone who needs the connection waits for the same attempt, and shares its failure.
type Attempt<S> = Shared<BoxFuture<'static, Result<Arc<Open<S>>, String>>>;

pub(super) struct Open<S: Server> {
    pub(super) line: Held,
    pub(super) connection: S::Connection,
}

impl<S: Server> Links<S> {
    pub(super) fn new(server: S) -> Self {
        Self { server: Arc::new(server), attempts: Mutex::default() }
    }

    pub(super) fn open(&self, hold: bool, second: bool, messages: usize) -> Attempt<S> {
        let mut attempts = self.attempts.lock().unwrap_or_else(PoisonError::into_inner);
        let stripes = &mut attempts[usize::from(hold)][usize::from(second)];
        if messages >= LARGE && !hold {
            stripes.move_on();
        }
        let slot = &mut stripes.current;
        slot.take_if(|attempt| match attempt.clone().now_or_never() {
            Some(Ok(open)) => open.line.is_cut(),
            Some(Err(_)) => true,
            None => false,
        });
        slot.get_or_insert_with(|| {
            // On a task of its own, since any of those who wait for it may stop waiting.
            let task = tokio::spawn(connect(self.server.clone()));
            task.map(|ended| ended.unwrap_or_else(|_| Err("the client failed".into())))
                .boxed()
                .shared()
        })
        .clone()
    }
}

async fn connect<S: Server>(server: Arc<S>) -> Result<Arc<Open<S>>, String> {
    let line = Held::default();
    match tokio::time::timeout(CONNECT_TIMEOUT, server.connect(&line)).await {
        Ok(connection) => Ok(Arc::new(Open { connection: connection?, line })),
        Err(_) => Err(line.with_remark(format!("no answer in {CONNECT_TIMEOUT:?}"))),
    }
}

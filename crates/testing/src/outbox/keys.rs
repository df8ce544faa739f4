//! Idempotency keys and given ids, which behave as the unique indexes of the schema do.

use std::{
    collections::{HashMap, HashSet},
    sync::Mutex,
};

use bytes::Bytes;
use tokio::sync::Notify;

use crate::lock;

/// An idempotency key or a given id, which only one message may have.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Unique {
    Key {
        tenant: Option<String>,
        scope: String,
        key: String,
    },
    Id(String),
    /// A debounce's key. A transaction has it only until it ends.
    Burst {
        tenant: Option<String>,
        topic: String,
        key: String,
    },
}

/// The id and the payload of the message that has it.
pub(super) type First = (String, Bytes);

#[derive(Default)]
pub(super) struct Keys {
    /// The message that has each, and whether its transaction has committed.
    taken: Mutex<HashMap<Unique, (First, bool)>>,
    /// The id of each burst's message, as last committed.
    pub(super) bursts: Mutex<HashMap<Unique, String>>,
    ended: Notify,
}

impl Keys {
    /// Adds `unique` to a transaction's `own`, or returns the message that has it. If that is in
    /// another open transaction, it waits for that to end.
    pub(super) async fn take(
        &self,
        own: &mut HashSet<Unique>,
        unique: Unique,
        message: First,
    ) -> Option<First> {
        loop {
            let ended = self.ended.notified();
            {
                let mut taken = lock(&self.taken);
                let Some((first, committed)) = taken.get(&unique) else {
                    own.insert(unique.clone());
                    taken.insert(unique, (message, false));
                    return None;
                };
                if *committed || own.contains(&unique) {
                    return Some(first.clone());
                }
            }
            ended.await;
        }
    }

    /// Ends a transaction. A commit keeps its keys for good, and a rollback frees them.
    pub(super) fn end(&self, own: &mut HashSet<Unique>, commit: bool) {
        let mut taken = lock(&self.taken);
        for unique in own.drain() {
            let stays = commit && !matches!(unique, Unique::Burst { .. });
            if let Some((first, _)) = taken.remove(&unique).filter(|_| stays) {
                taken.insert(unique, (first, true));
            }
        }
        self.ended.notify_waiters();
    }
}

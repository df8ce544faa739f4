//! Makes requests that have the same key take turns, so that a flood of them delays no others.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
};

use axum::http::StatusCode;
use sendoff_core::lock;
use tokio::sync::Semaphore;

use crate::Problem;

/// The most requests of one key that run or wait.
const MAX_REQUESTS: usize = 16;

pub(super) struct Turns {
    /// How many requests of one key run at once.
    at_once: usize,
    /// Only the keys that have requests, each with their number.
    keys: Mutex<HashMap<String, (usize, Arc<Semaphore>)>>,
}

/// Counts a request under its key until it is dropped.
struct Counted<'a> {
    turns: &'a Turns,
    key: &'a str,
}

impl Turns {
    pub(super) fn new(at_once: usize) -> Self {
        Self { at_once, keys: Mutex::default() }
    }

    /// Does `work` in its turn, or refuses it if too many are waiting for theirs.
    pub(super) async fn run<T>(
        &self,
        key: &str,
        work: impl Future<Output = T>,
    ) -> Result<T, Problem> {
        let (_counted, running) = self.join(key).ok_or_else(|| {
            Problem::new(StatusCode::TOO_MANY_REQUESTS, "nothing was done. Try again in a moment")
        })?;
        let _turn = running.acquire().await;
        Ok(work.await)
    }

    fn join<'a>(&'a self, key: &'a str) -> Option<(Counted<'a>, Arc<Semaphore>)> {
        let mut keys = self.keys();
        let (count, running) =
            keys.entry(key.into()).or_insert_with(|| (0, Semaphore::new(self.at_once).into()));
        (*count < MAX_REQUESTS).then(|| {
            *count += 1;
            (Counted { turns: self, key }, running.clone())
        })
    }

    fn keys(&self) -> MutexGuard<'_, HashMap<String, (usize, Arc<Semaphore>)>> {
        lock(&self.keys)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        let mut keys = self.turns.keys();
        match keys.get_mut(self.key) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => _ = keys.remove(self.key),
        }
    }
}

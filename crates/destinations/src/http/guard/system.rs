//! Asks the system's resolver, whose lookups block a thread and cannot be cancelled.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, ToSocketAddrs},
    sync::{Arc, Mutex},
    thread,
};

use async_trait::async_trait;
use tokio::sync::{Semaphore, watch};

use super::Resolver;
use crate::lock;

/// The most names that one guard looks up at once.
const MAX_LOOKUPS: usize = 512;

type Found = io::Result<Vec<IpAddr>>;
type Lookup = watch::Receiver<Option<Found>>;
type UnderWay = Mutex<HashMap<String, Lookup>>;

/// A customer can make its names hang. So callers share the lookup of a name, and it runs outside
/// Tokio's blocking pool, which connecting to the database needs.
pub(super) struct System {
    look_up: fn(&str) -> Found,
    under_way: Arc<UnderWay>,
    turns: Arc<Semaphore>,
}

impl System {
    pub(super) fn new() -> Self {
        Self::with(MAX_LOOKUPS, |name| Ok((name, 0).to_socket_addrs()?.map(|it| it.ip()).collect()))
    }

    fn with(most: usize, look_up: fn(&str) -> Found) -> Self {
        Self { look_up, under_way: Arc::default(), turns: Semaphore::new(most).into() }
    }

    async fn join_or_start(&self, name: &str) -> io::Result<Lookup> {
        if let Some(lookup) = lock(&self.under_way).get(name) {
            return Ok(lookup.clone());
        }
        let turn = self.turns.clone().acquire_owned().await.map_err(io::Error::other)?;
        let mut under_way = lock(&self.under_way);
        if let Some(lookup) = under_way.get(name) {
            return Ok(lookup.clone());
        }
        let (sender, lookup) = watch::channel(None);
        let (look_up, all, own) = (self.look_up, self.under_way.clone(), name.to_owned());
        thread::Builder::new().name("sendoff-lookup".into()).spawn(move || {
            let found = look_up(&own);
            lock(&all).remove(&own);
            sender.send_replace(Some(found));
            // The thread keeps the turn, since it outlasts a caller that gives up.
            drop(turn);
        })?;
        under_way.insert(name.into(), lookup.clone());
        Ok(lookup)
    }
}

#[async_trait]
impl Resolver for System {
    async fn resolve(&self, name: &str) -> Found {
        let mut lookup = self.join_or_start(name).await?;
        let found = lookup.wait_for(Option::is_some).await.map_err(io::Error::other)?;
        found.as_ref().expect("it was waited for").as_ref().cloned().map_err(copy)
    }
}

/// Keeps the system's code, which tells a lack of files from a fault of the name.
fn copy(error: &io::Error) -> io::Error {
    let described = || io::Error::new(error.kind(), error.to_string());
    error.raw_os_error().map_or_else(described, io::Error::from_raw_os_error)
}

#[cfg(test)]
mod tests {
    use std::{sync::RwLock, time::Duration};

    use tokio::time::timeout;

    use super::*;

    static GATE: RwLock<()> = RwLock::new(());

    #[test]
    fn a_hanging_name_holds_one_thread_and_threads_are_bounded() {
        let system = System::with(2, |name| match name {
            "good" => Ok(vec![[93, 184, 0, 1].into()]),
            _ => GATE.read().map_or(Ok(vec![]), |_| Err(io::Error::from_raw_os_error(24))),
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let within = |millis, name| {
            let limit = Duration::from_millis(millis);
            runtime.block_on(async { timeout(limit, system.resolve(name)).await.ok() })
        };
        let closed = GATE.write().unwrap();
        assert!((0..20).all(|_| within(1, "a").is_none()));
        assert_eq!(within(30_000, "good").unwrap().unwrap().len(), 1);

        while system.turns.available_permits() == 0 {
            thread::yield_now();
        }
        assert!(["b", "c", "d"].into_iter().all(|name| within(1, name).is_none()));
        assert_eq!(lock(&system.under_way).len(), 2);

        drop(closed);
        assert_eq!(within(30_000, "c").unwrap().unwrap_err().raw_os_error(), Some(24));
    }
}

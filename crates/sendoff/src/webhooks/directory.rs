//! What a relay knows of the endpoints that it is sending to.
//!
//! An attempt uses an endpoint's row only if the read of it began less than [`FRESH_FOR`] before the
//! attempt did, and a change waits that long before it answers. So no attempt that starts after the answer
//! uses the old row, on any relay, and no relay has to be told or even be running.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use sendoff_core::{lock, store::Flow};
use sendoff_destinations::http::webhooks::Recipient;
use sendoff_postgres::{Database, operations::webhooks::EndpointRow};

use super::{Result, Webhooks, batcher::Batcher};

pub(super) const FRESH_FOR: Duration = Duration::from_millis(250);
/// The endpoints that are in use are read again once they are this old, at most this often. If they all
/// went stale together, thousands of attempts would wait for one read, and then each open a connection.
const REFRESH_AFTER: Duration = Duration::from_millis(150);
const REFRESH_INTERVAL: Duration = Duration::from_millis(50);
/// Past this many endpoints, those that are not fresh are forgotten.
const MAX_REMEMBERED: usize = 4096;

/// An endpoint, as it was read.
pub(super) struct Known {
    read_at: Instant,
    /// Another attempt has used it since.
    in_use: AtomicBool,
    pub(super) revision: i64,
    pub(super) disabled: bool,
    /// The [`Health`] that the database is known to have.
    pub(super) reported: AtomicU8,
    pub(super) opened: Arc<Result<Opened>>,
}

#[derive(Clone, Copy)]
pub(super) enum Health {
    Up,
    Failing,
    /// It was failing when it was read, and the next failure may be the one that disables it.
    Unsure,
}

/// The decrypted part, which is kept from one read to the next.
pub(super) struct Opened {
    pub(super) tenant: String,
    pub(super) recipient: Recipient,
    /// When one of its old secrets stops signing.
    until: Option<Timestamp>,
}

/// An endpoint, or none if it has been deleted, or why it cannot be read.
type Lookup = Result<Option<Arc<Known>>, String>;

pub(super) struct Directory {
    webhooks: Webhooks,
    database: Database,
    known: Mutex<FxHashMap<Flow, Arc<Known>>>,
    reads: Batcher<Flow, Lookup>,
    /// It is locked during a refresh, so that there is one at a time.
    refreshed_at: tokio::sync::Mutex<Instant>,
}

impl Directory {
    pub(super) fn new(webhooks: Webhooks, database: Database) -> Self {
        let (known, refreshed_at) = (Mutex::default(), Instant::now().into());
        Self { webhooks, database, known, reads: Batcher::new(), refreshed_at }
    }

    pub(super) async fn get(&self, flow: Flow) -> Lookup {
        let (known, now) = (self.known().get(&flow).cloned(), Instant::now());
        if let Some(known) = known.filter(|it| now - it.read_at < FRESH_FOR) {
            known.in_use.store(true, Relaxed);
            if now - known.read_at >= REFRESH_AFTER
                && let Ok(mut last) = self.refreshed_at.try_lock()
                && now - *last >= REFRESH_INTERVAL
            {
                *last = now;
                return Box::pin(self.refresh(flow, now)).await.or(Ok(Some(known)));
            }
            return Ok(Some(known));
        }
        let read = Box::pin(self.reads.call(flow, |flows| self.read(flows))).await;
        read.unwrap_or_else(|| Err("the read was cut short".into()))
    }

    pub(super) fn forget(&self, flow: Flow) {
        self.known().remove(&flow);
    }

    /// Reads an endpoint, along with those in use that will soon be as old.
    async fn refresh(&self, flow: Flow, now: Instant) -> Lookup {
        let mut flows = vec![flow];
        let is_due = |it: &Known| {
            now - it.read_at >= REFRESH_AFTER - REFRESH_INTERVAL && it.in_use.swap(false, Relaxed)
        };
        flows.extend(self.known().iter().filter(|(_, it)| is_due(it)).map(|(flow, _)| flow));
        self.read(flows).await.swap_remove(0)
    }

    async fn read(&self, flows: Vec<Flow>) -> Vec<Lookup> {
        let mut before: FxHashMap<_, _> = {
            let known = self.known();
            flows
                .iter()
                .map(|flow| (*flow, known.get(flow).filter(|it| it.is_reusable()).cloned()))
                .collect()
        };
        let wanted =
            before.iter().map(|(flow, it)| (*flow, it.as_ref().map_or(0, |it| it.revision)));
        let (wanted, read_at) = (Vec::from_iter(wanted), Instant::now());
        let rows = match self.database.read_endpoints(self.webhooks.name(), &wanted).await {
            Ok(rows) => rows,
            Err(error) => return vec![Err(error.to_string()); flows.len()],
        };
        let found = rows.into_iter().filter_map(|it| {
            let opened = match &it.row {
                Some(row) => self.open(row).into(),
                None => before.remove(&it.flow)??.opened.clone(),
            };
            let reported =
                AtomicU8::new(if it.failing { Health::Unsure } else { Health::Up } as u8);
            let (revision, disabled, in_use) = (it.revision, it.disabled, false.into());
            let known = Known { read_at, in_use, revision, disabled, reported, opened };
            Some((it.flow, Arc::new(known)))
        });
        let found: FxHashMap<_, _> = found.collect();
        let answers = flows.iter().map(|flow| Ok(found.get(flow).cloned())).collect();
        let mut known = self.known();
        // Looking only when the table would grow keeps this from being a pass for each read.
        if known.len() + found.len() > known.capacity().max(MAX_REMEMBERED) {
            known.retain(|_, it| it.read_at.elapsed() < FRESH_FOR);
        }
        known.extend(found);
        answers
    }

    fn open(&self, row: &EndpointRow) -> Result<Opened> {
        let secrets = self.webhooks.0.keys.open(self.webhooks.name(), row)?;
        let until = secrets.still_signing().map(|(_, until)| *until).min();
        Ok(Opened { tenant: row.tenant.clone(), recipient: secrets.recipient()?, until })
    }

    fn known(&self) -> MutexGuard<'_, FxHashMap<Flow, Arc<Known>>> {
        lock(&self.known)
    }
}

impl Known {
    fn is_reusable(&self) -> bool {
        matches!(&*self.opened, Ok(it) if it.until.is_none_or(|until| until > Timestamp::now()))
    }
}

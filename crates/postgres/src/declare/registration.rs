//! What a running relay records of its configuration, beside its lease.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use jiff::Timestamp;
use sendoff_core::{lock, store::RelayId, text::storable};
use serde_json::{Value, json};

use super::Declaration;
use crate::Database;

const MAX_ERROR_CHARS: usize = 1000;

/// A relay's present configuration. Its store writes this whenever the relay joins or is updated.
#[derive(Clone, Default)]
pub struct Registration(Arc<Mutex<Registered>>);

#[derive(Default)]
struct Registered {
    /// The id of its latest lease.
    relay: Option<RelayId>,
    declaration: Option<i64>,
    destinations: BTreeMap<String, String>,
    stale: Vec<String>,
    failure: Option<Value>,
}

impl Registration {
    /// The relay now runs with this declaration, and with destinations that have these digests.
    pub fn load(&self, declaration: &Declaration, destinations: BTreeMap<String, String>) {
        let (mut registered, declaration) = (lock(&self.0), Some(declaration.fingerprint()));
        *registered =
            Registered { relay: registered.relay, declaration, destinations, ..<_>::default() };
    }

    /// A reload has failed, and the relay runs as it did.
    pub fn fail(&self, error: &str) {
        let error = storable(error, MAX_ERROR_CHARS);
        lock(&self.0).failure =
            Some(json!({ "at": Timestamp::now().as_microsecond(), "error": error }));
    }

    /// Whether the last reload failed.
    pub fn has_failed(&self) -> bool {
        lock(&self.0).failure.is_some()
    }

    /// The relay's file now gives these queues other destinations. Returns whether that is news.
    pub fn set_stale(&self, queues: Vec<String>) -> bool {
        let stale = &mut lock(&self.0).stale;
        std::mem::replace(stale, queues) != *stale
    }

    pub(super) fn relay(&self) -> Option<RelayId> {
        lock(&self.0).relay
    }

    /// The `declaration` and the `profile` to store for this lease.
    pub(crate) fn row(&self, relay: RelayId) -> (Option<i64>, Value) {
        let mut registered = lock(&self.0);
        registered.relay = Some(relay);
        let Registered { declaration, destinations, stale, failure, .. } = &*registered;
        (*declaration, json!({ "destinations": destinations, "stale": stale, "failure": failure }))
    }
}

impl Database {
    /// The same database for one relay, whose stores write `registration`. While that relay runs,
    /// its declaration outranks other relays' earlier ones.
    #[doc(hidden)]
    pub fn registered_as(&self, registration: &Registration) -> Self {
        let mut database = self.clone();
        database.registration = Some(registration.clone());
        database
    }
}

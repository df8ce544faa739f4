//! The successive versions of `sendoff.toml` that the soak applies.

use std::{net::SocketAddr, path::Path};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use sendoff::postgres::operations::QueueSettings;

use crate::{
    message::{BURST_TOPIC, CUSTOMERS, HOLDING, JOBS, QUEUES, TICK_TOPIC, Topic},
    relays::{LEASE, TIMEOUT},
    schedules::{DECLARED, EVERY_SECOND},
    world::DEDUPE,
};

/// The queues whose lanes and concurrency change with each version.
const CHANGING: [usize; 3] = [0, JOBS, CUSTOMERS];

/// A secret of 32 bytes that only this name has.
pub(crate) fn secret(name: &str) -> String {
    BASE64_STANDARD.encode(format!("{name:32}"))
}

/// Each version moves a topic between the two `"hold"` queues, and changes the lanes and
/// concurrency of others.
#[derive(Clone, Copy, Default)]
pub(crate) struct Version(pub(crate) usize);

impl Version {
    /// The file for one relay, whose requests go to `path`.
    pub(crate) fn file(self, root: &Path, receiver: SocketAddr, path: &str) -> String {
        let queue = |(index, name)| {
            let policy = if CHANGING.contains(&index) {
                format!("lanes = {}\nconcurrency = {}", self.lanes(), self.concurrency())
            } else if HOLDING.contains(&index) {
                "on_unknown = 'hold'".into()
            } else {
                String::new()
            };
            let destination = match index {
                JOBS => "pull = {}".into(),
                CUSTOMERS => format!(
                    "webhooks.encryption_key = {{ file = {key:?} }}
                    webhooks.allow_hosts = ['{receiver}']
                    webhooks.expose = ['ordering_key']",
                    key = root.join("key"),
                ),
                _ => format!(
                    "http = {{ url = 'http://{receiver}{path}', secret = {{ file = 'secret' }} }}"
                ),
            };
            format!(
                "[queues.{name}]
                topics = {topics:?}
                timeout = '{TIMEOUT:?}'
                retry = {{ max_attempts = 100000, min_backoff = '100ms', max_backoff = '1s' }}
                {policy}
                {destination}\n",
                topics = self.topics(index),
            )
        };
        format!(
            "lease = '{LEASE:?}'
            shutdown_grace = '{LEASE:?}'
            [retention]
            delivered = '2s'
            discarded = '3s'
            history = '5s'
            dedupe = '{DEDUPE:?}'
            archive.folder = {archive:?}
            [schedules.{DECLARED}]
            cron = '{EVERY_SECOND}'
            topic = '{TICK_TOPIC}'
            missed = 'all'
            {queues}",
            archive = root.join("archive"),
            queues = QUEUES.into_iter().enumerate().map(queue).collect::<String>(),
        )
    }

    /// Checks that the database has this version's settings.
    pub(crate) fn check(self, stored: &[QueueSettings]) -> Result<()> {
        for (index, name) in QUEUES.into_iter().enumerate() {
            let queue = stored.iter().find(|queue| queue.name == name);
            let fits = queue.is_some_and(|queue| {
                let policy = (queue.lanes as usize, queue.concurrency as usize);
                queue.topics == self.topics(index)
                    && (!CHANGING.contains(&index) || policy == (self.lanes(), self.concurrency()))
            });
            ensure!(fits, "version {} was applied last, and the database has {queue:?}", self.0);
        }
        Ok(())
    }

    fn topics(self, queue: usize) -> Vec<&'static str> {
        match QUEUES[queue] {
            "all" => vec!["soak.*"],
            "some" => vec![Topic::Expiring.name(), Topic::Many.name()],
            "jobs" => vec![Topic::Many.name()],
            "customers" => vec![Topic::Invoice.name(), Topic::Many.name()],
            "timed" => vec![BURST_TOPIC, TICK_TOPIC],
            "side" => vec!["side.*"],
            // A queue must take some topic, so these two also take one that is never used.
            _ if queue == HOLDING[self.0 % 2] => vec![Topic::Moving.name(), "unused"],
            _ => vec!["unused"],
        }
    }

    fn lanes(self) -> usize {
        [3, 2, 4, 1][self.0 % 4]
    }

    fn concurrency(self) -> usize {
        64 + self.0
    }
}

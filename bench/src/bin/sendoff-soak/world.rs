//! Everything that the soak runs, and that its faults can reach.

use std::{
    collections::HashMap,
    fs,
    net::SocketAddr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use sendoff::{Database, Schema};
use sendoff_devdb::{Server, testing::Proxy};
use tokio::time::{Instant, sleep};
use tokio_postgres::{Client, NoTls, error::SqlState};

use crate::{
    api::Api,
    config::{Version, secret},
    effects::EFFECTS,
    ledger::{Ledger, files::path},
    producer::COMMIT_RECORD,
    receiver::Outage,
    relays::{OUTDATED, RELAYS, Relay},
    worker::Mishap,
};

/// How long anything may take to recover.
pub(crate) const RECOVERY_TIMEOUT: Duration = Duration::from_secs(120);
pub(crate) const POLL: Duration = Duration::from_millis(100);
/// How long idempotency keys are kept.
pub(crate) const DEDUPE: Duration = Duration::from_secs(10);

pub(crate) struct World {
    // Declared first, so that the relays end before their server.
    pub(crate) relays: Vec<Relay>,
    pub(crate) outdated: Relay,
    pub(crate) server: tokio::sync::Mutex<Server>,
    /// A URL that bypasses the faulty proxies.
    pub(crate) url: String,
    pub(crate) database: Database,
    /// The version that was applied last. Lock it to change or check the queues' settings.
    pub(crate) applied: tokio::sync::Mutex<Version>,
    pub(crate) producers_network: Proxy,
    pub(crate) producers_url: String,
    pub(crate) outage: Mutex<Option<Outage>>,
    /// The outages that affect one tenant each.
    pub(crate) tenant_outages: Mutex<HashMap<Option<String>, Outage>>,
    /// What is to happen to the next workers that get a claim.
    pub(crate) mishaps: Mutex<Vec<Mishap>>,
    pub(crate) api: Api,
    pub(crate) receiver: SocketAddr,
    root: PathBuf,
    ledger: Mutex<Ledger>,
}

impl World {
    /// Starts a server with no schema in it, and keeps the other files in `root`.
    pub(crate) async fn new(root: &Path, receiver: SocketAddr) -> Result<Self> {
        let server = Server::temporary()
            // Only PostgreSQL crashes here, never the machine, so nothing needs to reach the disk.
            .setting("fsync", "off")
            .setting("max_connections", 300)
            .setting("max_wal_size", "256MB")
            // Retention runs in seconds here, so vacuum must too.
            .setting("autovacuum_naptime", "5s")
            .start()?;
        let (url, producers_network) = (server.url(), Proxy::to(server.port())?);
        let database = Database::new(url.parse()?, Schema::default());
        server.psql("sendoff", COMMIT_RECORD)?;
        server.psql("sendoff", EFFECTS)?;
        fs::write(root.join("key"), secret("endpoints"))?;
        let relays = (0..RELAYS).map(|index| Relay::new(index, root, &server));
        let world = Self {
            relays: relays.collect::<Result<_>>()?,
            outdated: Relay::new(OUTDATED, root, &server)?,
            server: server.into(),
            producers_url: producers_network.url(&url),
            url,
            database,
            applied: Version::default().into(),
            receiver,
            producers_network,
            outage: None.into(),
            tenant_outages: Mutex::default(),
            mishaps: Mutex::default(),
            api: Api::new(),
            root: root.into(),
            ledger: Mutex::default(),
        };
        (0..RELAYS).try_for_each(|relay| world.configure(relay, Version::default()))?;
        fs::create_dir(world.archived())?;
        world.break_archive(false)?;
        Ok(world)
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub(crate) fn relay(&self, index: usize) -> Option<&Relay> {
        self.relays.iter().chain([&self.outdated]).nth(index)
    }

    /// Replaces the file that a relay reads when it next starts or reloads.
    pub(crate) fn configure(&self, relay: usize, version: Version) -> Result<()> {
        let revision = self.ledger().files.revision(relay);
        self.write_files(relay, version, &path(relay, revision), |file| file)
    }

    /// Gives a relay the URL with this path, the secret that goes with it, and an edited file.
    pub(crate) fn write_files(
        &self,
        relay: usize,
        version: Version,
        path: &str,
        edit: impl FnOnce(String) -> String,
    ) -> Result<()> {
        let folder = &self.relay(relay).context("no such relay")?.folder;
        let file = edit(version.file(&self.root, self.receiver, path));
        for (name, text) in [("secret", secret(path)), ("sendoff.toml", file)] {
            fs::write(folder.join("next"), text)?;
            fs::rename(folder.join("next"), folder.join(name))?;
        }
        Ok(())
    }

    /// Where the archive's files are. The relays reach them through a link.
    pub(crate) fn archived(&self) -> PathBuf {
        self.root.join("archived")
    }

    /// Points the archive's link at a plain file, so that writes fail, or back at its folder.
    pub(crate) fn break_archive(&self, broken: bool) -> Result<()> {
        let target = if broken { self.root.join("relay-0/sendoff.toml") } else { self.archived() };
        symlink(target, self.root.join("next"))?;
        Ok(fs::rename(self.root.join("next"), self.root.join("archive"))?)
    }
}

/// A connection that is opened again once a fault has closed it.
#[derive(Default)]
pub(crate) struct Session(Option<Client>);

impl Session {
    pub(crate) async fn client(&mut self, url: &str) -> Result<&Client> {
        let client = match self.0.take().filter(|client| !client.is_closed()) {
            Some(client) => client,
            None => retry_sql(url, |client| async { Ok(client) }).await?,
        };
        Ok(self.0.insert(client))
    }

    /// Rolls back any open transaction.
    pub(crate) fn close(&mut self) {
        self.0 = None;
    }
}

/// The faults break connections. No other error is expected.
pub(crate) fn is_disconnection(error: &tokio_postgres::Error) -> bool {
    error
        .code()
        .is_none_or(|code| [SqlState::ADMIN_SHUTDOWN, SqlState::CRASH_SHUTDOWN].contains(code))
}

/// Runs `work` on a new connection, retrying while the faults make it fail.
pub(crate) async fn retry_sql<T, F>(url: &str, work: impl Fn(Client) -> F) -> Result<T>
where
    F: Future<Output = Result<T, tokio_postgres::Error>>,
{
    retry(|| async {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
        tokio::spawn(connection);
        Ok(work(client).await?)
    })
    .await
}

/// Retries `work` while the faults make it fail.
pub(crate) async fn retry<T, F: Future<Output = Result<T>>>(work: impl Fn() -> F) -> Result<T> {
    let deadline = Instant::now() + RECOVERY_TIMEOUT;
    loop {
        match work().await {
            Err(_) if Instant::now() < deadline => sleep(POLL).await,
            done => return done.with_context(|| format!("it failed for {RECOVERY_TIMEOUT:?}")),
        }
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

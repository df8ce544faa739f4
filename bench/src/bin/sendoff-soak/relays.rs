//! The `sendoff serve` processes, each connected to the database through its own faulty proxy.

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitStatus,
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use sendoff_bench::{Serve, address_in};
use sendoff_devdb::{Server, testing::Proxy};
use tokio::time::{Instant, sleep};

use crate::{
    api::{WEBHOOKS_TOKEN, WORKER_TOKEN},
    world::{POLL, RECOVERY_TIMEOUT, lock},
};

pub(crate) const RELAYS: usize = 3;
/// The index of an extra relay, which runs only briefly and with an older file.
pub(crate) const OUTDATED: usize = RELAYS;
/// The relay that is never stopped, so that its memory has time to show a leak.
pub(crate) const LONG_LIVED: usize = 0;
pub(crate) const LEASE: Duration = Duration::from_secs(3);
pub(crate) const TIMEOUT: Duration = Duration::from_secs(2);
/// How long after a freeze a relay's requests may still be ones that it began before it.
const LATE_REQUEST_WINDOW: Duration = Duration::from_secs(2);
const VARIABLES: [(&str, &str); 3] = [
    ("SENDOFF_LISTEN", "127.0.0.1:0"),
    ("SENDOFF_WORKER_TOKEN", WORKER_TOKEN),
    ("SENDOFF_WEBHOOKS_TOKEN", WEBHOOKS_TOKEN),
];

pub(crate) struct Relay {
    pub(crate) network: Proxy,
    /// Held by the fault that is acting on this relay.
    pub(crate) fault_lock: tokio::sync::Mutex<()>,
    pub(crate) folder: PathBuf,
    database_url: String,
    /// None while it is meant to be down.
    process: Mutex<Option<Serve>>,
    /// Where its API is, likewise.
    address: Mutex<Option<String>>,
    late_until: Mutex<Instant>,
}

impl Relay {
    pub(crate) fn new(index: usize, root: &Path, server: &Server) -> Result<Self> {
        let folder = root.join(format!("relay-{index}"));
        fs::create_dir(&folder)?;
        let network = Proxy::to(server.port())?;
        let (database_url, late_until) = (network.url(&server.url()), Instant::now().into());
        Ok(Self {
            network,
            fault_lock: ().into(),
            folder,
            database_url,
            process: None.into(),
            address: None.into(),
            late_until,
        })
    }

    /// Starts the relay, and restarts it as a supervisor would for as long as the database is down.
    pub(crate) async fn start(&self) -> Result<()> {
        let deadline = Instant::now() + RECOVERY_TIMEOUT;
        let log = || self.log();
        let (known, mut starting) = (log().len(), None);
        while !log()[known..].contains("relaying") {
            ensure!(Instant::now() < deadline, "a relay cannot start:\n{}", &log()[known..]);
            if starting
                .as_mut()
                .map_or(Ok(true), |serve: &mut Serve| serve.status().map(|ended| ended.is_some()))?
            {
                starting =
                    Some(Serve::start_with(&self.folder, &self.database_url, "log", &VARIABLES)?);
            }
            sleep(POLL).await;
        }
        *lock(&self.process) = starting;
        *lock(&self.address) = address_in(&log()).map(String::from);
        Ok(())
    }

    pub(crate) fn address(&self) -> Option<String> {
        lock(&self.address).clone()
    }

    /// Sends SIGHUP, and waits for the relay to act on it. Returns its complaint, if it refuses the file.
    pub(crate) async fn reload(&self) -> Result<Option<String>> {
        let (known, deadline) = (self.log().len(), Instant::now() + RECOVERY_TIMEOUT);
        self.signal(Signal::SIGHUP)?;
        loop {
            let log = self.log();
            let lines = log[known..].split_inclusive('\n').filter(|line| line.ends_with('\n'));
            for line in lines.filter(|line| !line.contains("waiting for the database")) {
                if line.contains("cannot reload") {
                    return Ok(Some(line.into()));
                } else if line.contains("reloaded") {
                    return Ok(None);
                }
            }
            ensure!(Instant::now() < deadline, "a relay does not reload:\n{}", &log[known..]);
            sleep(POLL).await;
        }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        lock(&self.process).as_ref().context("the relay is down")?.signal(signal)
    }

    /// Sends SIGTERM, and checks that the relay exits successfully.
    pub(crate) async fn terminate(&self) -> Result<()> {
        let status = self.end(Signal::SIGTERM).await?;
        ensure!(status.success(), "after SIGTERM, a relay ended with {status}");
        Ok(())
    }

    pub(crate) async fn end(&self, signal: Signal) -> Result<ExitStatus> {
        self.megabytes()?;
        *lock(&self.address) = None;
        let mut process = lock(&self.process).take().context("the relay is down already")?;
        process.signal(signal)?;
        let ended = tokio::time::timeout(LEASE * 5, process.ended()).await;
        ended.with_context(|| format!("a relay outlived {signal} and its grace"))?
    }

    pub(crate) async fn freeze(&self, length: Duration) -> Result<()> {
        *lock(&self.late_until) = Instant::now() + length + RECOVERY_TIMEOUT;
        self.signal(Signal::SIGSTOP)?;
        sleep(length).await;
        *lock(&self.late_until) = Instant::now() + LATE_REQUEST_WINDOW;
        self.signal(Signal::SIGCONT)
    }

    pub(crate) fn may_be_late(&self) -> bool {
        Instant::now() < *lock(&self.late_until)
    }

    /// Its resident memory, if it is meant to be running. It is an error if it has ended by itself.
    pub(crate) fn megabytes(&self) -> Result<Option<f64>> {
        let Some(process) = &mut *lock(&self.process) else { return Ok(None) };
        if let Some(status) = process.status()? {
            bail!("the relay in {} ended by itself, with {status}", self.folder.display());
        }
        process.megabytes().map(Some)
    }
}

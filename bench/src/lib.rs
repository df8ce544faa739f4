//! What the benchmark and the soak share: the real `sendoff` command, as a child process, and a
//! database to upgrade.

pub mod version_1;

use std::{
    env,
    fs::{self, File},
    path::{self, Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::process::{Child, Command};

/// The program that `SENDOFF_BIN` names, or else the `sendoff` beside this one.
pub fn binary() -> Result<PathBuf> {
    let beside = env::current_exe()?.with_file_name("sendoff");
    let binary = path::absolute(env::var_os("SENDOFF_BIN").map_or(beside, PathBuf::from))?;
    let remedy = "build sendoff-cli in the same profile, or set SENDOFF_BIN";
    ensure!(binary.exists(), "{} is missing: {remedy}", binary.display());
    Ok(binary)
}

/// `sendoff`, with the `sendoff.toml` in `folder` and none of the caller's own settings.
pub fn sendoff(folder: &Path, database_url: &str) -> Result<Command> {
    let mut command = Command::new(binary()?);
    command.env_clear().env("DATABASE_URL", database_url).current_dir(folder);
    command.stdin(Stdio::null()).kill_on_drop(true);
    Ok(command)
}

/// Where the last relay in a log listens.
pub fn address_in(log: &str) -> Option<&str> {
    Some(log.rsplit_once("Listening on http://")?.1.split_once('\n')?.0)
}

/// A `sendoff serve` process. Dropping it kills the process.
pub struct Serve(Child);

impl Serve {
    /// Starts a relay, which appends its log to the file `log` in `folder`.
    pub fn start(folder: &Path, database_url: &str, log: &str) -> Result<Self> {
        Self::start_with(folder, database_url, log, &[])
    }

    /// As [`start`](Self::start), with these environment variables.
    pub fn start_with(
        folder: &Path,
        database_url: &str,
        log: &str,
        variables: &[(&str, &str)],
    ) -> Result<Self> {
        let log = File::options().create(true).append(true).open(folder.join(log))?;
        let mut command = sendoff(folder, database_url)?;
        Ok(Self(command.arg("serve").envs(variables.iter().copied()).stderr(log).spawn()?))
    }

    /// Starts a relay whose console takes `token`, and returns it with its address on loopback.
    pub async fn listening(
        folder: &Path,
        database_url: &str,
        token: &str,
    ) -> Result<(Self, String)> {
        let log = folder.join("log");
        File::create(&log)?;
        let variables = [("SENDOFF_LISTEN", "127.0.0.1:0"), ("SENDOFF_TOKEN", token)];
        let mut relay = Self::start_with(folder, database_url, "log", &variables)?;
        loop {
            let (ended, log) = (relay.status()?.is_some(), fs::read_to_string(&log)?);
            ensure!(!ended, "the relay has ended: {log}");
            if let Some(address) = address_in(&log) {
                return Ok((relay, address.into()));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid()?.try_into()?), signal)?)
    }

    /// Waits for it to end.
    pub async fn ended(&mut self) -> Result<ExitStatus> {
        Ok(self.0.wait().await?)
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.0.try_wait()?)
    }

    /// Its resident memory now, in megabytes.
    pub fn megabytes(&self) -> Result<f64> {
        self.memory("VmRSS:")
    }

    /// The most resident memory that it has had, in megabytes.
    pub fn peak_megabytes(&self) -> Result<f64> {
        self.memory("VmHWM:")
    }

    fn memory(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()?))
            .context("memory is read from /proc, which needs Linux")?;
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let kibibytes = line.context("the relay has ended")?.trim_end_matches("kB").trim();
        Ok(kibibytes.parse::<f64>()? * 1024.0 / 1e6)
    }

    fn pid(&self) -> Result<u32> {
        self.0.id().context("the relay has ended")
    }
}

//! Child processes, with their output kept.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{self, Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::NamedTempFile;

use super::eventually;

/// The binary under test.
pub(crate) fn binary() -> PathBuf {
    let built = env!("CARGO_BIN_EXE_sendoff");
    path::absolute(env::var_os("SENDOFF_BIN").unwrap_or(built.into())).unwrap()
}

/// The binary, to be run in `dir`.
pub(crate) fn sendoff(dir: &Path) -> Command {
    let mut command = without_settings(binary());
    command.current_dir(dir);
    command
}

/// A command that none of the caller's own settings for Sendoff or PostgreSQL reach.
pub(crate) fn without_settings(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for name in
        ["DATABASE_URL", "SENDOFF_DIRECT_URL", "SENDOFF_CONFIG", "SENDOFF_SCHEMA", "SENDOFF_LOG"]
    {
        command.env_remove(name);
    }
    for role in sendoff::access::Role::ALL {
        command.env_remove(role.variable());
    }
    let ours = |name: &[u8]| {
        ["PG", "OTEL_", "SENDOFF_LOG_"].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    };
    for (name, _) in env::vars_os().filter(|(name, _)| ours(name.as_encoded_bytes())) {
        command.env_remove(name);
    }
    command.env("PSQLRC", "/dev/null").env("NO_COLOR", "1").stdin(Stdio::null());
    command
}

/// A process that is killed when this is dropped. A failing test prints its log.
pub(crate) struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Self { child: command.spawn().unwrap(), stdout, stderr }
    }

    /// Starts a command that relays, and returns once it has declared its queues.
    #[track_caller]
    pub(crate) fn relay(command: &mut Command) -> Self {
        let mut relay = Self::spawn(command);
        eventually("the relay starts", || !relay.is_running() || relay.log().contains("relaying"));
        assert!(relay.log().contains("relaying"), "the relay ended at once");
        relay
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Its standard output so far.
    pub(crate) fn stdout(&self) -> String {
        read(&self.stdout)
    }

    /// Its standard error so far.
    pub(crate) fn log(&self) -> String {
        read(&self.stderr)
    }

    /// The host and port of a relay that listens.
    #[track_caller]
    pub(crate) fn address(&self) -> String {
        let log = self.log();
        log.lines().find_map(|line| line.strip_prefix("Listening on http://")).unwrap().into()
    }

    /// The most memory that it has held, in megabytes.
    pub(crate) fn peak_megabytes(&self) -> u64 {
        peak_megabytes(self.pid())
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().try_into().unwrap()), signal).unwrap();
    }

    /// SIGSTOP.
    pub(crate) fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    /// SIGCONT.
    pub(crate) fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// SIGTERM, without waiting.
    pub(crate) fn terminate(&self) {
        self.signal(Signal::SIGTERM);
    }

    /// SIGTERM, after which it must end well.
    #[track_caller]
    pub(crate) fn stop(self) -> Output {
        self.terminate();
        self.wait().ok()
    }

    /// `kill -9`. Returns when it has gone.
    pub(crate) fn kill(mut self) -> Output {
        self.child.kill().unwrap();
        self.wait()
    }

    #[track_caller]
    pub(crate) fn wait(mut self) -> Output {
        eventually("the process ends", || !self.is_running());
        let code = self.child.wait().unwrap().code();
        Output { code, stdout: self.stdout(), stderr: self.log() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if thread::panicking() {
            let log = self.log();
            let tail = &log[log.floor_char_boundary(log.len().saturating_sub(4000))..];
            eprintln!("--- process {} logged:\n{tail}", self.pid());
        }
    }
}

/// The most memory that a running process has held.
pub(crate) fn peak_megabytes(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024 / 1_000_000
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}

/// What a process left.
#[derive(Debug)]
pub(crate) struct Output {
    /// None if a signal ended it.
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Output {
    /// Asserts that it ended well.
    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that it ended well, and parses its standard output.
    #[track_caller]
    pub(crate) fn json(self) -> serde_json::Value {
        let stdout = self.ok().stdout;
        serde_json::from_str(&stdout).unwrap_or_else(|error| panic!("{error}: {stdout}"))
    }

    /// Asserts that it failed, without a panic, and that standard error has each of `words`.
    #[track_caller]
    pub(crate) fn refused(self, words: &[&str]) -> Self {
        assert!(!matches!(self.code, None | Some(0 | 101)), "{self:?}");
        for word in words {
            assert!(self.stderr.contains(word), "{word:?} is not in:\n{}", self.stderr);
        }
        self
    }
}

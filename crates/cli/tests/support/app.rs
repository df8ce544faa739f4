//! What one test has to itself: a database, and a folder for `sendoff.toml`.

use std::{fs, ops::Deref, path::Path, process::Command};

use sendoff_devdb::{Server, testing::migrated_database};
use serde_json::Value;
use tempfile::TempDir;

use super::{Output, Process, Session, eventually_eq, sendoff};

/// An installation of Sendoff. It is also a [`Session`] on its database.
pub(crate) struct App {
    pub(crate) url: String,
    session: Session,
    dir: TempDir,
    _server: Option<Server>,
}

impl App {
    /// A fresh database with the schema, and an empty folder.
    pub(crate) fn new() -> Self {
        Self::at(migrated_database())
    }

    /// As [`new`](Self::new), with this `sendoff.toml`.
    pub(crate) fn with(config: &str) -> Self {
        let app = Self::new();
        app.config(config);
        app
    }

    /// An empty folder, and the database at `url` as it is.
    pub(crate) fn at(url: String) -> Self {
        Self { session: Session::open(&url), url, dir: TempDir::new().unwrap(), _server: None }
    }

    /// As [`new`](Self::new), on a server of its own. Any transaction on a server can pin the log.
    pub(crate) fn alone() -> Self {
        let server = Server::temporary().setting("fsync", "off").start().unwrap();
        let app = Self::at(server.url()).migrated();
        Self { _server: Some(server), ..app }
    }

    pub(crate) fn migrated(self) -> Self {
        self.run(&["migrate"]).ok();
        self
    }

    /// The folder that commands run in.
    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.dir().join(name), contents).unwrap();
    }

    /// Replaces `sendoff.toml`.
    pub(crate) fn config(&self, text: &str) {
        self.write("sendoff.toml", text);
    }

    /// Another connection.
    pub(crate) fn connect(&self) -> Session {
        Session::open(&self.url)
    }

    /// Replaces the connection, after the server has restarted.
    pub(crate) fn reconnect(&mut self) {
        self.session = self.connect();
    }

    /// Goes on with the database at another URL.
    pub(crate) fn move_to(&mut self, url: String) {
        self.url = url;
        self.reconnect();
    }

    /// `sendoff ARGS` in the folder and on the database, for [`Process::spawn`].
    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = sendoff(self.dir());
        command.args(args).env("DATABASE_URL", &self.url);
        command
    }

    /// Runs `sendoff ARGS` to its end.
    #[track_caller]
    pub(crate) fn run(&self, args: &[&str]) -> Output {
        Process::spawn(&mut self.command(args)).wait()
    }

    /// Runs a command whose arguments have no spaces.
    #[track_caller]
    pub(crate) fn cli(&self, line: &str) -> Output {
        self.start(line).wait()
    }

    /// As [`cli`](Self::cli), without waiting for it.
    pub(crate) fn start(&self, line: &str) -> Process {
        Process::spawn(&mut self.command(&line.split_whitespace().collect::<Vec<_>>()))
    }

    /// What such a command prints with `--json`.
    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        self.cli(&format!("{line} --json")).json()
    }

    /// Starts `sendoff serve`, and returns once it has declared its queues.
    #[track_caller]
    pub(crate) fn serve(&self) -> Process {
        Process::relay(&mut self.command(&["serve"]))
    }

    /// Declares the file's queues, and leaves no relay running.
    #[track_caller]
    pub(crate) fn declare(&self) {
        self.serve().stop();
    }

    /// Whether any table holds the word, as text or as bytes.
    #[track_caller]
    pub(crate) fn stores(&self, word: &str) -> bool {
        let found = self.sql(&format!(
            "select bool_or(query_to_xml(format('select t::text from sendoff.%I t', tablename), true, false, '')::text
                ~ ('{word}|' || encode('{word}', 'hex')))
            from pg_tables where schemaname = 'sendoff'"
        ));
        found == "t"
    }

    /// The states that hold any of a queue's messages, as in `"dead 1, delivered 20"`.
    #[track_caller]
    pub(crate) fn states(&self, queue: &str) -> String {
        self.sql(&format!(
            "select string_agg(key || ' ' || value, ', ' order by key)
            from sendoff.backlog b, jsonb_each(to_jsonb(b))
            where b.queue = $${queue}$$ and key = any('{{{}}}') and value <> '0'",
            sendoff::State::ALL.map(sendoff::State::name).join(",")
        ))
    }

    /// Waits until [`states`](Self::states), which is in alphabetical order, reads `expected`.
    #[track_caller]
    pub(crate) fn await_states(&self, queue: &str, expected: &str) {
        eventually_eq(|| self.states(queue), expected);
    }
}

impl Deref for App {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

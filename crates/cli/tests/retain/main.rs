//! Retention and archives, on the real binary.

mod docs;
mod failing;
mod frozen;
mod pace;
mod policy;
mod pruning;
mod reading_back;
mod replies;
mod s3;
#[path = "../support/mod.rs"]
mod support;

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
};

use sendoff_archive::Lines;
use serde_json::Value;
use support::App;

/// A queue that prints every message of the topics `q` and `q.*`.
const QUEUE: &str = "[queues.q]\ntopics = ['q', 'q.*']\nstdout = {}\n";
/// Whatever has been settled has expired.
const AT_ONCE: &str = "[retention]\ndelivered = '0s'\ndiscarded = '0s'\n";
const FOLDER: &str = "archive.folder = 'archive'\n";

impl App {
    /// An installation with [`QUEUE`], the default retention and no relay.
    fn printing() -> Self {
        let app = Self::alone();
        app.config(QUEUE);
        app.cli("apply").ok();
        app
    }

    /// Delivers what is due, and returns the envelopes that were printed.
    #[track_caller]
    fn deliver(&self) -> Vec<Value> {
        let printed = self.cli("run-once --budget 80s").ok().stdout;
        printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Moves all that has been settled to the folder, and then goes back to keeping everything.
    #[track_caller]
    fn archive_all(&self) -> Value {
        self.archive_under(AT_ONCE)
    }

    /// As [`archive_all`](Self::archive_all), for what has expired under this `[retention]`.
    #[track_caller]
    fn archive_under(&self, retention: &str) -> Value {
        let queues = fs::read_to_string(self.dir().join("sendoff.toml")).unwrap();
        let apply = |retention: &str| {
            self.write("prune.toml", format!("{queues}{retention}"));
            self.cli("apply --force --config prune.toml").ok();
        };
        apply(&format!("{retention}{FOLDER}"));
        let pruned = self.json("prune --config prune.toml");
        apply("[retention]");
        pruned
    }

    /// How many messages the database has a payload for.
    fn payloads(&self) -> i64 {
        self.number("select count(payload) from sendoff.log")
    }

    /// The folder's finished files, by name.
    fn files(&self) -> Vec<PathBuf> {
        let list =
            |path: &Path| fs::read_dir(path).into_iter().flatten().map(|e| e.unwrap().path());
        let mut files: Vec<_> =
            list(&self.dir().join("archive")).flat_map(|day| list(&day)).collect();
        files.sort();
        files
    }

    /// Every line in the folder.
    fn archived(&self) -> Vec<Value> {
        let mut all = Vec::new();
        for file in self.files() {
            let mut lines = Lines::open(&file).unwrap();
            while let Some(line) = lines.next_line().unwrap() {
                all.push(serde_json::from_slice(line).unwrap());
            }
        }
        all
    }

    /// Messages with awkward payloads and every field, under one key.
    fn enqueue_awkward(&self) {
        self.sql(
            r#"select sendoff.enqueue_bytes('q', decode(string_agg(lpad(to_hex(n), 2, '0'), ''), 'hex'), 'k')
            from generate_series(0, 255) n;
            select sendoff.enqueue_bytes('q', string_agg(sha256(int4send(n)), ''), 'k') from generate_series(1, 32768) n;
            select sendoff.enqueue_bytes('q', '', 'k');
            select sendoff.enqueue('q.é', E'{ "b":1.10,\r\n"a":"\\u0000" }', 'k', 'once', '0001-01-01Z',
                metadata => '{"x\ny": "\u2028", "": ""}', id => 'my/id', payload_version => 65535, tenant => 'é');
            select sendoff.enqueue('q', '1', 'k', 'once', idempotency_scope => 'one', created_at => '2001-01-01Z');
            select sendoff.enqueue('q', '2', 'k', 'once', idempotency_scope => 'two');"#,
        );
    }
}

/// One field of each object, as text.
fn column(objects: &[Value], field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    objects.iter().map(|object| text(&object[field])).collect()
}

/// Some counts of a report.
fn counts<const N: usize>(report: &Value, names: [&str; N]) -> [u64; N] {
    names.map(|name| report[name].as_u64().unwrap_or_else(|| panic!("no {name} in {report}")))
}

/// The whole reply to a request with no body.
fn request(address: &str, line: &str) -> String {
    let (mut socket, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    socket.write_all(format!("{line} HTTP/1.0\r\nhost: {address}\r\n\r\n").as_bytes()).unwrap();
    socket.read_to_string(&mut reply).unwrap();
    reply
}

//! `sendoff dev`, used as its own output says.

use std::{fs, io::Write, net::TcpStream, path::Path, process::Command};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::support::{
    Gate, Process, Receiver, Reply, Session,
    api::{Answer, request},
    binary, eventually, eventually_eq, sendoff, without_settings,
};

/// Returns once it is ready, with the URL that it has printed.
fn dev(dir: &Path, args: &[&str]) -> (Process, String) {
    let mut command = sendoff(dir);
    command.arg("dev").args(args).env("DATABASE_URL", "not a URL").env("PGSSLMODE", "require");
    ready(&mut command)
}

fn ready(command: &mut Command) -> (Process, String) {
    let mut dev = Process::spawn(command);
    eventually("it is ready", || !dev.is_running() || dev.stdout().contains("postgres://"));
    let stdout = dev.stdout();
    let url = stdout[stdout.find("postgres://").unwrap()..].split([' ', '\n', '"']).next().unwrap();
    (dev, url.to_owned())
}

/// Runs each indented line that it has printed, as if pasted.
fn paste(dir: &Path, dev: &Process) -> String {
    let stdout = dev.stdout();
    let script = stdout.lines().filter_map(|line| line.strip_prefix("  ")).map(|line| match line {
        _ if line.contains("/psql ") => format!("{line} -v ON_ERROR_STOP=1 <<'END'\n"),
        _ if line.starts_with("select") => format!("{line}\nEND\n"),
        _ => format!("{line}\n"),
    });
    let mut shell = without_settings("sh");
    shell.args(["-ec", &script.collect::<String>()]).current_dir(dir);
    Process::spawn(&mut shell).wait().ok().stdout
}

fn is_listening(url: &str) -> bool {
    TcpStream::connect(url.split(['@', '/']).nth(3).unwrap()).is_ok()
}

#[test]
fn dev_prints_every_topic_keeps_its_data_and_makes_way_for_a_file() {
    let dir = TempDir::new().unwrap();
    let (first, url) = dev(dir.path(), &[]);
    assert!(paste(dir.path(), &first).contains("dev-print"));
    Session::open(&url).enqueue("anything", "", "\x1b[2J");
    for line in [r#"orders.created  key customer-7  {"id": 42}"#, r"anything  \u{1b}[2J"] {
        eventually(line, || first.stdout().contains(line));
    }
    Process::spawn(sendoff(dir.path()).arg("dev")).wait().refused(&["another PostgreSQL"]);
    first.signal(Signal::SIGINT);
    first.wait().ok();
    assert!(!is_listening(&url));

    let (second, url) = dev(dir.path(), &[]);
    let session = Session::open(&url);
    assert_eq!(session.sql("select queue, delivered from sendoff.backlog"), "dev-print|2");
    let (old, new) = (Receiver::ok(), Receiver::ok());
    let file = dir.path().join("sendoff.toml");
    let queues = || session.sql("select name from sendoff.queues");
    fs::write(&file, "leese = '1s'").unwrap();
    eventually("it reports the file", || second.log().contains("sendoff.toml:1"));
    assert_eq!(queues(), "dev-print");
    fs::write(&file, old.queue("q", "")).unwrap();
    eventually_eq(queues, "q");
    session.enqueue("q", "", "to its own queue");
    old.await_count(1);
    let is_shown =
        |line: &str| line.contains("  q  delivered  ") && line.ends_with("to its own queue");
    eventually("it prints any queue", || second.stdout().lines().any(is_shown));

    // Some editors move the old file away, and then rename a new one.
    fs::write(dir.path().join("new"), new.queue("q", "") + &new.queue("added", "")).unwrap();
    fs::rename(&file, dir.path().join("sendoff.toml~")).unwrap();
    fs::rename(dir.path().join("new"), &file).unwrap();
    session.enqueue("added", "", "");
    new.await_count(1);
    session.enqueue("q", "", "to the new URL");
    new.await_body("to the new URL");
    second.stop();
    assert!(!is_listening(&url));
}

#[test]
fn the_demo_shows_rollback_retry_tenants_and_what_to_fix_and_leaves_no_queue_behind() {
    let dir = TempDir::new().unwrap();
    let args = ["--dir", "my data", "--schema", "order"];
    let (demo, url) = dev(dir.path(), &[&args[..], &["--demo"]].concat());
    let line = |words: &[&str]| {
        let find =
            || demo.stdout().lines().position(|it| words.iter().all(|word| it.contains(word)));
        eventually(&words.join(" "), || find().is_some());
        find().unwrap()
    };
    line(&["dead", "demo.invoice", "tenant acme", "HTTP 422"]);
    line(&["unknown", "demo.refund", "tenant globex"]);
    line(&["delivered", "demo.newsletter", "tenant umbrella"]);
    assert!(line(&["retrying", "demo.paid"]) < line(&["demo.paid", "attempt 2 delivered"]));
    line(&["order 2 rolled back"]);
    line(&["delivered", "demo.report"]);
    let pasted = paste(dir.path(), &demo);
    assert!(
        ["demo.thanks", "umbrella", "demo.report"].iter().all(|it| pasted.contains(it)),
        "{pasted}"
    );
    line(&["delivered", "key customer-7"]);

    // The user's own messages are shown, and a first file leaves the exercise as it is.
    Session::open(&url).sql(r#"select "order".enqueue('early', '1')"#);
    line(&["unrouted", "early"]);
    let file = dir.path().join("sendoff.toml");
    fs::write(&file, "[queues.mine]\ntopics = 'early'\npull = {}").unwrap();
    line(&["  mine  pending  ", "early"]);

    let mut replay = sendoff(dir.path());
    replay.args(
        "messages replay --queue dev-demo --state dead --schema order --reason mended".split(' '),
    );
    Process::spawn(replay.env("DATABASE_URL", &url)).wait().ok();
    let freed =
        ["demo.invoice", "demo.receipt", "demo.thanks"].map(|it| line(&["  delivered  ", it]));
    assert!(freed.is_sorted());
    assert_eq!(Session::open(&url).sql("select id from demo_orders where id < 3"), "1");
    let stdout = demo.stop().stdout;
    assert!(!stdout.contains(r#"{"order":2}"#), "{stdout}");

    fs::remove_file(file).unwrap();
    fs::write(dir.path().join("mine.toml"), "[queues.mine]\ntopics = 'mine'\nstdout = {}").unwrap();
    let (mine, url) = dev(dir.path(), &[&args[..], &["--config", "mine.toml", "--json"]].concat());
    let welcome: serde_json::Value = serde_json::from_str(&mine.stdout()).unwrap();
    assert_eq!(welcome["url"], url);
    let [console, api, token] =
        ["console", "api", "token"].map(|key| welcome[key].as_str().unwrap());
    assert!(
        api.starts_with("http://127.0.0.1:") && console.ends_with(token) && !stdout.contains(token)
    );
    let status = |token| {
        let mut stream = TcpStream::connect(api.split('/').nth(2).unwrap()).unwrap();
        stream.write_all(request(token, "GET status", "", "").as_bytes()).unwrap();
        Answer::read(stream).status
    };
    assert_eq!([token, ""].map(status), [200, 401]);
    assert_eq!(Session::open(&url).sql(r#"select queue from "order".backlog"#), "mine");
    assert_eq!(Session::open(&url).number(r#"select count(*) from "order".stored_schedules"#), 0);
    assert!(dir.path().join("my data/data").is_dir() && !dir.path().join(".sendoff").exists());
    mine.kill();
    eventually("the server stops all the same", || !is_listening(&url));
}

#[test]
fn dev_refuses_a_wrong_file_or_missing_binaries_with_the_remedy() {
    let dir = TempDir::new().unwrap();
    let run = |command: &mut Command| Process::spawn(command.arg("dev")).wait();
    run(sendoff(dir.path()).env("SENDOFF_PG_BIN", dir.path())).refused(&["correct it or unset it"]);
    fs::write(dir.path().join("sendoff.toml"), "leese = '1s'").unwrap();
    run(&mut sendoff(dir.path())).refused(&["sendoff.toml:1", "did you mean"]);
    assert!(!dir.path().join(".sendoff/data").exists());
}

#[test]
fn dev_stops_gracefully_when_its_terminal_closes_except_under_nohup() {
    let (dir, gate) = (TempDir::new().unwrap(), Gate::default());
    let held = gate.clone();
    let receiver = Receiver::new(move |_| Reply::ok().when(&held));
    fs::write(dir.path().join("sendoff.toml"), receiver.queue("q", "")).unwrap();
    let start = |script| {
        ready(without_settings("sh").args(["-c", script]).arg(binary()).current_dir(dir.path()))
    };

    // As on a closed terminal, each write to the log fails. The tests may be under nohup themselves.
    let (first, url) = start(r#"exec env --default-signal=HUP "$0" dev 2>/dev/full"#);
    Session::open(&url).enqueue("q", "", "in flight");
    receiver.await_count(1);
    first.signal(Signal::SIGHUP);
    gate.open();
    first.wait().ok();
    assert!(!is_listening(&url));

    let (second, url) = start(r#"exec nohup "$0" dev"#);
    second.signal(Signal::SIGHUP);
    let session = Session::open(&url);
    session.enqueue("q", "", "afterwards");
    eventually_eq(|| session.sql("select delivered from sendoff.backlog"), "2");
    assert!(!second.stop().stderr.contains("SIGHUP"));
    assert_eq!(receiver.bodies(), ["in flight", "afterwards"]);
}

/// Runs its arguments as an ordinary user who sees no PostgreSQL, with only `./bin` on the path.
/// That has an apt with versions 13, 15 and 16. Its sudo runs nothing, and only says what it was asked.
const BARE_MACHINE: &str = r#"
    for folder in /usr/lib/postgresql /usr/pgsql-* /usr/libexec/postgresql*; do
        [ ! -d "$folder" ] || mount -t tmpfs none "$folder"
    done
    mkdir bin
    ln -s "$(command -v id)" "$(command -v grep)" "$(command -v ln)" bin
    script() { printf '#!/bin/sh\n%s\n' "$2" >"$1"; chmod +x "$1"; }
    script server "echo 'the new PostgreSQL 16'; [ \$1 = --version ]"
    script bin/apt-get 'exit 1'
    script bin/apt-cache 'case $2 in *-1[356]) echo "$2";; *) echo "$2-pgvector";; esac'
    script bin/sudo 'echo "sudo $*" >&2; case $* in
        tee*) read -r line; echo "$line" >&2;;
        *install\ --yes*) for it in postgres initdb psql; do ln server bin/$it; done;; esac'
    eval "$CHANGE"
    exec unshare --map-user 1000 --map-group 1000 env -u SENDOFF_PG_BIN PATH="$PWD/bin" "$@""#;

#[test]
fn dev_installs_a_missing_postgresql_unless_it_cannot_or_must_not() {
    let run = |change: &str, args: &[&str]| {
        let (dir, mut command) = (TempDir::new().unwrap(), without_settings("unshare"));
        command.args(["--map-root-user", "--mount", "sh", "-ec", BARE_MACHINE, "sh"]);
        command.arg(binary()).arg("dev").args(args).current_dir(dir.path());
        Process::spawn(command.env("CHANGE", change).env_remove("SENDOFF_NO_INSTALL")).wait()
    };
    let steps = [
        "with apt-get, through sudo",
        "apt-get update",
        "create_main_cluster = false",
        "--no-remove postgresql-16",
        "sudo rm -f /etc/postgresql-common/createcluster.d/",
        "initdb failed",
    ];
    let said = run("", &[]).refused(&steps).stderr;
    assert!(steps.map(|step| said.find(step)).is_sorted(), "{said}");

    let advice = "SENDOFF_PG_BIN";
    run("script bin/apt-cache :", &[]).refused(&["apt has none of", advice]);
    let failing = r#"script bin/sudo 'echo "sudo $*" >&2; [ $1 != env ]'"#;
    run(failing, &[]).refused(&["sudo rm -f", advice]);
    for (change, args, ending) in [
        ("", &["--no-install"][..], advice),
        ("", &["--json"], advice),
        ("export SENDOFF_NO_INSTALL=1", &[], advice),
        ("rm bin/apt-get", &[], advice),
        ("rm bin/sudo", &[], advice),
        ("echo leese = 1 >sendoff.toml", &[], "sendoff.toml:1"),
        ("for it in postgres initdb psql; do ln server bin/$it; done", &[], "initdb failed"),
    ] {
        let said = run(change, args).refused(&[ending]).stderr;
        assert!(!said.contains("Installing"), "{change} {args:?}: {said}");
    }
}

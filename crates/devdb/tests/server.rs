//! A private server's life, with real processes.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};
use sendoff_devdb::{Error, Server};
use tempfile::TempDir;

/// A folder that, like `/root`, no other account can enter.
fn private_dir() -> TempDir {
    tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir().unwrap()
}

fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn log(dir: &Path) -> String {
    fs::read_to_string(dir.join("postgres.log")).unwrap()
}

fn postmaster(dir: &Path) -> Pid {
    let text = fs::read_to_string(dir.join("data/postmaster.pid")).unwrap();
    Pid::from_raw(text.lines().next().unwrap().parse().unwrap())
}

fn program() -> Command {
    Command::new(env!("CARGO_BIN_EXE_sendoff-devdb"))
}

/// Starts the program as a shell would, in a group of its own, and returns when its server is up.
fn start_parent(command: &mut Command) -> (Child, u16) {
    let mut parent =
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(parent.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (parent, url.rsplit([':', '/']).nth(1).unwrap().parse().unwrap())
}

fn answers(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

#[test]
fn data_and_url_last_between_runs_below_a_private_folder() {
    let parent = private_dir();
    let dir = parent.path().join("it's a $folder");
    let server = Server::open(&dir).start().unwrap();
    server.psql("sendoff", "create table kept as select 42 as answer").unwrap();
    let (url, port) = (server.url(), server.port());
    drop(server);
    assert!(log(&dir).contains("database system is shut down"));

    let server = Server::open(&dir).start().unwrap();
    assert_eq!(server.url(), url);
    drop(server);

    let _squatter = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let server = Server::open(&dir).start().unwrap();
    assert_ne!(server.port(), port);
    assert_eq!(server.psql("sendoff", "table kept").unwrap(), "42");
}

#[test]
fn only_loopback_with_the_password_gets_in() {
    let server = Server::temporary().start().unwrap();
    let listening =
        "select current_setting('listen_addresses'), current_setting('unix_socket_directories')";
    assert_eq!(server.psql("sendoff", listening).unwrap(), "127.0.0.1|");
    assert_eq!(
        server.dir().join("password").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert!(!format!("{server:?}").contains(server.password()));

    let logs_in = |url: &str| {
        Command::new(server.bin_dir().join("psql"))
            .args(["-Xwc", "select", url])
            .output()
            .unwrap()
            .status
            .success()
    };
    let url = server.create_database("odd \"name\"/?=é").unwrap();
    assert!(logs_in(&url));
    assert!(!logs_in(&url.replace(server.password(), "guess")));
}

#[test]
fn a_crashed_or_stopped_server_comes_back_on_its_port() {
    let mut server = Server::temporary().start().unwrap();
    server.psql("sendoff", "create table kept as select 42 as answer").unwrap();
    server.crash();
    assert!(!answers(server.port()));
    server.start_again().unwrap();
    assert!(log(server.dir()).contains("automatic recovery"));

    server.stop();
    assert!(!answers(server.port()));
    server.start_again().unwrap();
    assert!(!log(server.dir()).contains("automatic recovery"));
    assert_eq!(server.psql("sendoff", "table kept").unwrap(), "42");

    let dir = server.dir().to_owned();
    drop(server);
    assert!(!dir.exists());
}

#[test]
fn a_folder_serves_one_server_at_a_time() {
    let dir = private_dir();
    let mut first = Server::open(dir.path()).start().unwrap();
    let error = Server::open(dir.path()).start().unwrap_err();
    assert!(matches!(error, Error::InUse(_)), "{error}");
    assert_eq!(first.psql("sendoff", "select 1").unwrap(), "1");

    // A server that somebody started by hand has only its pid file and its port to show.
    let pid_file = dir.path().join("data/postmaster.pid");
    let (port, contents) = (first.port(), fs::read(&pid_file).unwrap());
    first.stop();
    assert!(matches!(Server::open(dir.path()).start(), Err(Error::InUse(_))));
    drop(first);
    fs::write(&pid_file, contents).unwrap();
    let _by_hand = TcpListener::bind(("127.0.0.1", port)).unwrap();
    assert!(matches!(Server::open(dir.path()).start(), Err(Error::InUse(_))));
}

#[test]
fn a_stale_pid_file_is_no_obstacle_even_if_its_process_id_is_reused() {
    let bystander = Server::temporary().start().unwrap();
    let mut server = Server::temporary().start().unwrap();
    let pid = postmaster(server.dir());
    kill(pid, Signal::SIGKILL).unwrap();
    server.stop();
    let pid_file = server.dir().join("data/postmaster.pid");
    let stale = fs::read_to_string(&pid_file).unwrap();
    fs::write(
        &pid_file,
        stale.replacen(&pid.to_string(), &postmaster(bystander.dir()).to_string(), 1),
    )
    .unwrap();

    server.start_again().unwrap();
    assert_eq!(server.psql("sendoff", "select 1").unwrap(), "1");
}

#[test]
fn a_killed_parent_leaves_no_server_and_no_temporary_folder() {
    let temp = private_dir();
    let (mut parent, port) = start_parent(program().env("TMPDIR", temp.path()));
    assert_eq!(fs::read_dir(&temp).unwrap().count(), 1);
    killpg(Pid::from_raw(parent.id() as i32), Signal::SIGKILL).unwrap();
    parent.wait().unwrap();
    wait_until("the server stops", || !answers(port));
    wait_until("the folder goes", || fs::read_dir(&temp).unwrap().count() == 0);
}

#[test]
fn ctrl_c_reaches_only_the_parent_and_the_next_run_can_follow_at_once() {
    let dir = private_dir();
    let (mut parent, _) = start_parent(program().arg(dir.path()));
    let foreground = Pid::from_raw(parent.id() as i32);
    assert_ne!(getpgid(Some(postmaster(dir.path()))).unwrap(), foreground);
    killpg(foreground, Signal::SIGKILL).unwrap();
    parent.wait().unwrap();

    let server = Server::open(dir.path()).start().unwrap();
    assert!(log(server.dir()).contains("database system was shut down"), "{}", log(server.dir()));
}

#[test]
fn an_interrupted_first_run_is_begun_again() {
    let dir = private_dir();
    fs::create_dir_all(dir.path().join("initdb.tmp/base")).unwrap();
    assert_eq!(Server::open(dir.path()).start().unwrap().psql("sendoff", "select 1").unwrap(), "1");
}

#[test]
fn errors_name_the_cause_and_the_remedy() {
    let error = Server::temporary().setting("fsink", "off").start().unwrap_err().to_string();
    assert!(error.contains("unrecognized configuration parameter \"fsink\""), "{error}");

    let dir = private_dir();
    let output = program().env("SENDOFF_PG_BIN", dir.path()).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8(output.stderr).unwrap().contains("correct it or unset it"));

    let data = dir.path().join("data");
    fs::create_dir(&data).unwrap();
    fs::write(data.join("PG_VERSION"), "9.6\n").unwrap();
    let error = Server::open(dir.path()).start().unwrap_err().to_string();
    assert!(error.contains("data of PostgreSQL 9.6"), "{error}");
}

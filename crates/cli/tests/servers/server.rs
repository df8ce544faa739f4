//! nginx, gunicorn and Node, in front of the example receivers.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::Path,
    process::Command,
};

use nix::sys::signal::Signal::{SIGHUP, SIGQUIT, SIGTERM};
use sendoff_devdb::testing::installed;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Process, eventually, free_address};

pub(crate) const SECRET: &str = "whsec_c2VuZG9mZi10ZXN0LXNlY3JldC1udW1iZXItb25l";
const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// Over HTTP/1.1, in front of Node.
    Nginx,
    /// Over TLS and HTTP/2, in front of Node.
    NginxHttp2,
    /// As `Nginx`, but passing on headers with a `_`.
    NginxUnderscores,
    /// With its default worker, which closes each connection.
    Gunicorn,
    /// With threads, which keep connections alive.
    GunicornThreads,
    Node,
    /// Over HTTP/2 without TLS.
    NodeHttp2,
}

impl Kind {
    pub(crate) const ALL: [Self; 7] = [
        Self::Nginx,
        Self::NginxHttp2,
        Self::NginxUnderscores,
        Self::Gunicorn,
        Self::GunicornThreads,
        Self::Node,
        Self::NodeHttp2,
    ];

    fn is_nginx(self) -> bool {
        matches!(self, Self::Nginx | Self::NginxHttp2 | Self::NginxUnderscores)
    }

    pub(crate) fn is_node(self) -> bool {
        matches!(self, Self::Node | Self::NodeHttp2)
    }
}

pub(crate) struct Server {
    kind: Kind,
    address: SocketAddr,
    command: Command,
    process: Option<Process>,
    /// What its earlier processes printed.
    printed: String,
    upstream: Option<Box<Server>>,
    dir: TempDir,
}

impl Server {
    pub(crate) fn start(kind: Kind) -> Self {
        if kind.is_nginx() {
            let upstream = Self::start(Kind::Node);
            let mut nginx = Self::nginx(kind, &upstream.url());
            nginx.upstream = Some(upstream.into());
            return nginx;
        }
        let (address, dir) = (free_address(), TempDir::new().unwrap());
        let mut command;
        if kind.is_node() {
            command = Command::new("node");
            command
                .arg("examples/node/receiver.js")
                .args((kind == Kind::NodeHttp2).then_some("--http2"));
            command.env("HOST", address.ip().to_string()).env("PORT", address.port().to_string());
        } else {
            command = Command::new(Path::new(CHECKOUT).join("target/python/bin/python"));
            command.args(["-B", "-m", "gunicorn", "--chdir=examples/python", "receiver:app"]);
            command.env("PYTHONPATH", Path::new(CHECKOUT).join("clients/python/src"));
            command.arg(format!("--bind={address}")).env("XDG_RUNTIME_DIR", dir.path());
            command.args((kind == Kind::GunicornThreads).then_some("--threads=4"));
        }
        command.current_dir(CHECKOUT).env("WEBHOOK_SECRET", SECRET);
        Self::run(kind, address, command, dir)
    }

    /// nginx in front of any URL. Its settings say only where things are.
    pub(crate) fn nginx(kind: Kind, upstream: &str) -> Self {
        let (address, dir) = (free_address(), TempDir::new().unwrap());
        let mut listen = format!("listen {address}");
        if kind == Kind::NginxHttp2 {
            let mut openssl = Command::new("openssl");
            openssl
                .args("req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem".split(' '));
            openssl.args(["-subj", &format!("/CN={}", address.ip())]).current_dir(&dir);
            Process::spawn(&mut openssl).wait().ok();
            listen += " ssl http2; ssl_certificate cert.pem; ssl_certificate_key key.pem";
        } else if kind == Kind::NginxUnderscores {
            listen += "; underscores_in_headers on";
        }
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|name| format!("{name}_temp_path {name};")).concat();
        // The user matters only to root, whose workers could not otherwise enter the folder.
        let config = format!(
            "daemon off; user root; pid nginx.pid; error_log stderr notice; events {{}}
            http {{
                access_log off; {temporary}
                server {{ {listen}; location / {{ proxy_pass {upstream}; }} }}
            }}"
        );
        fs::write(dir.path().join("nginx.conf"), config).unwrap();
        let mut command = Command::new(installed("nginx", None));
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(dir.path());
        Self::run(kind, address, command, dir)
    }

    fn run(kind: Kind, address: SocketAddr, command: Command, dir: TempDir) -> Self {
        let (process, printed, upstream) = Default::default();
        let mut server = Self { kind, address, command, process, printed, upstream, dir };
        server.spawn();
        server
    }

    fn spawn(&mut self) {
        let process = self.process.insert(Process::spawn(&mut self.command));
        eventually("the server listens", || {
            assert!(
                process.is_running(),
                "{:?} has ended; see scripts/install-test-tools",
                self.kind
            );
            TcpStream::connect(self.address).is_ok()
        });
    }

    fn url(&self) -> String {
        let scheme = if self.kind == Kind::NginxHttp2 { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }

    /// The table of a queue that takes the topic `name`, and signs with the file `secret`.
    pub(crate) fn queue(&self, name: &str, settings: &str) -> String {
        let certificate = self.dir.path().join("cert.pem");
        let trust = certificate.exists().then(|| format!("http.ca_file = {certificate:?}"));
        let transport =
            trust.or((self.kind == Kind::NodeHttp2).then(|| "http.http2 = true".into()));
        format!(
            "[queues.{name}]\ntopics = ['{name}']\nhttp.url = '{}'\nhttp.secret.file = 'secret'\n{}\n{settings}\n",
            self.url(),
            transport.unwrap_or_default(),
        )
    }

    /// Has it replace its workers, and returns once an old one has gone.
    pub(crate) fn reload(&self) {
        let process = self.process.as_ref().unwrap();
        let sign = if self.kind.is_nginx() { "exited with code 0" } else { "Worker exiting" };
        let before = process.log().matches(sign).count();
        process.signal(SIGHUP);
        eventually("it reloads", || process.log().matches(sign).count() > before);
    }

    /// Stops it as its service manager would, and starts it again.
    pub(crate) fn restart(&mut self) {
        let process = self.process.take().unwrap();
        process.signal(if self.kind.is_nginx() { SIGQUIT } else { SIGTERM });
        self.printed += &process.wait().stdout;
        self.spawn();
    }

    /// The lines that the receiver has printed, one for each request that it verified.
    fn lines(&self) -> String {
        match &self.upstream {
            Some(upstream) => upstream.lines(),
            None => self.printed.clone() + &self.process.as_ref().unwrap().stdout(),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.lines().matches('\n').count()
    }

    pub(crate) fn deliveries(&self) -> Vec<Value> {
        self.lines().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Drop for Server {
    /// Killing it would leave its workers running.
    fn drop(&mut self) {
        if let Some(process) = &mut self.process
            && process.is_running()
        {
            process.terminate();
            eventually("the server stops", || !process.is_running());
        }
    }
}

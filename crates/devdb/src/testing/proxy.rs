//! A network that fails on request.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use super::with_port;
use crate::error::{At, Error};

/// Forwards TCP connections from one port of 127.0.0.1 to another, until it is dropped.
///
/// A silent connection stays open and takes whatever is written to it, but passes on nothing, not
/// even a close. Keepalives are answered, so only a client's own deadline finds it out. Methods that
/// look for a text need the connection to be unencrypted. They find it in a prepared statement of
/// PostgreSQL's each time that is run.
///
/// ```
/// use sendoff_devdb::testing::{Proxy, shared};
///
/// let proxy = Proxy::to(shared().port())?;
/// assert!(proxy.url(&shared().url()).ends_with(&format!(":{}/sendoff", proxy.port())));
/// # Ok::<(), sendoff_devdb::Error>(())
/// ```
pub struct Proxy {
    port: u16,
    network: Arc<Shared>,
}

struct Shared(Mutex<Network>);

#[derive(Default)]
struct Network {
    upstream: u16,
    links: Vec<Arc<Link>>,
    /// New connections are silent too.
    silent: bool,
    /// New connections are closed at once.
    refusing: bool,
    trap: Option<Trap>,
    stopped: bool,
}

/// What happens to the next connection whose client sends `text`.
struct Trap {
    text: String,
    /// The server gets the request, and only its reply is lost.
    passes: bool,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    silent: AtomicBool,
    /// Closes in place of passing on the server's next bytes.
    doomed: AtomicBool,
}

impl Proxy {
    /// Starts forwarding to `upstream`.
    pub fn to(upstream: u16) -> Result<Self, Error> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).at("127.0.0.1")?;
        let port = listener.local_addr().at("127.0.0.1")?.port();
        let network = Arc::new(Shared(Mutex::new(Network { upstream, ..Network::default() })));
        let shared = network.clone();
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !shared.lock().stopped).flatten() {
                let _ = shared.connect(client); // with the server down, the client sees a close
            }
        });
        Ok(Self { port, network })
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// A [`Server`](crate::Server)'s URL, changed to lead through here.
    pub fn url(&self, direct: &str) -> String {
        with_port(direct, self.port)
    }

    /// Sends new connections to another port. The open ones stay where they are.
    pub fn redirect(&self, upstream: u16) {
        self.network.lock().upstream = upstream;
    }

    /// Closes every connection, at both ends.
    pub fn cut(&self) {
        self.network.lock().links.drain(..).for_each(|link| link.close());
    }

    /// Silences the open connections for good, and new ones until [`heal`](Self::heal).
    pub fn silence(&self) {
        let mut network = self.network.lock();
        network.silent = true;
        network.links.iter().for_each(|link| link.silent.store(true, SeqCst));
    }

    /// Closes every connection, and each new one until [`heal`](Self::heal).
    pub fn refuse(&self) {
        self.network.lock().refusing = true;
        self.cut();
    }

    /// Lets new connections work again.
    pub fn heal(&self) {
        let mut network = self.network.lock();
        (network.silent, network.refusing) = (false, false);
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.network.lock().links.len()
    }

    /// Silences the next connection whose client sends `text`, before the server gets it.
    pub fn silence_at(&self, text: &str) {
        self.network.lock().trap = Some(Trap { text: text.to_owned(), passes: false });
    }

    /// Passes on the next request that holds `text`, and closes its connection in place of the reply.
    pub fn drop_reply_to(&self, text: &str) {
        self.network.lock().trap = Some(Trap { text: text.to_owned(), passes: true });
    }

    /// Whether [`silence_at`](Self::silence_at) or [`drop_reply_to`](Self::drop_reply_to) is still
    /// waiting for its text.
    pub fn is_armed(&self) -> bool {
        self.network.lock().trap.is_some()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.network.lock().stopped = true;
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)); // wakes the listener
        self.cut();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Network> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn connect(self: &Arc<Self>, client: TcpStream) -> io::Result<()> {
        let mut network = self.lock();
        if network.refusing {
            return Ok(());
        }
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, network.upstream))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (silent, doomed) = (network.silent.into(), false.into());
        let link = Arc::new(Link { client, server, silent, doomed });
        network.links.push(link.clone());

        let shared = self.clone();
        thread::spawn(move || {
            thread::scope(|scope| {
                scope
                    .spawn(|| link.pump(&link.server, &link.client, |_| !link.doomed.load(SeqCst)));
                let mut prepared = Prepared::default();
                link.pump(&link.client, &link.server, |request| {
                    shared.spring_trap(&link, prepared.spelled_out(request));
                    true
                });
            });
            shared.lock().links.retain(|other| !Arc::ptr_eq(other, &link));
        });
        Ok(())
    }

    fn spring_trap(&self, link: &Link, request: &[u8]) {
        let holds = |text: &str| request.windows(text.len()).any(|part| part == text.as_bytes());
        if let Some(trap) = self.lock().trap.take_if(|trap| holds(&trap.text)) {
            if trap.passes { &link.doomed } else { &link.silent }.store(true, SeqCst);
        }
    }
}

/// The SQL of a connection's named statements.
#[derive(Default)]
struct Prepared(HashMap<Vec<u8>, Vec<u8>>);

impl Prepared {
    /// Nothing for a request that only prepares, and the SQL for one that runs what was prepared.
    fn spelled_out<'a>(&'a mut self, request: &'a [u8]) -> &'a [u8] {
        let mut texts = request.get(5..).unwrap_or_default().split(|&byte| byte == 0);
        match (request.first(), texts.next(), texts.next()) {
            (Some(b'P'), Some(name @ [b's', ..]), Some(sql)) => {
                self.0.insert(name.into(), sql.into());
                &[]
            }
            (Some(b'B'), _, Some(name)) => self.0.get(name).map_or(request, Vec::as_slice),
            _ => request,
        }
    }
}

impl Link {
    /// Copies one direction, for as long as `goes_on` says so of each read.
    fn pump(
        &self,
        mut from: &TcpStream,
        mut to: &TcpStream,
        mut goes_on: impl FnMut(&[u8]) -> bool,
    ) {
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let bytes = &buffer[..length];
            if !goes_on(bytes) || !self.silent.load(SeqCst) && to.write_all(bytes).is_err() {
                break;
            }
        }
        if !self.silent.load(SeqCst) {
            self.close();
        }
    }

    fn close(&self) {
        for stream in [&self.client, &self.server] {
            let _ = stream.shutdown(Shutdown::Both); // fails if that end has gone already
        }
    }
}

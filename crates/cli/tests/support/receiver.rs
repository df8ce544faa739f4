//! An HTTP receiver on loopback that follows a script and records what arrives.

use std::{
    collections::HashMap,
    fmt::Write,
    io,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{net::TcpListener, runtime::Runtime, sync::watch};

use super::eventually;

/// One request.
#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) at: Instant,
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) query: String,
    /// A `name: value` line for each header.
    pub(crate) headers: String,
    pub(crate) body: String,
    /// How many requests with this `webhook-id` and queue came before it.
    pub(crate) repeats: usize,
    /// How many other requests were unanswered when it came.
    pub(crate) overlap: usize,
    /// How many of those had its queue and ordering key.
    pub(crate) key_overlap: usize,
    /// The status that the script chose, or 0 for no answer. The script itself sees 0.
    pub(crate) status: u16,
}

impl Arrival {
    /// Empty if it is missing.
    pub(crate) fn header(&self, name: &str) -> &str {
        let value = self.headers.lines().find_map(|l| l.strip_prefix(name)?.strip_prefix(": "));
        value.unwrap_or("")
    }

    pub(crate) fn id(&self) -> &str {
        self.header("webhook-id")
    }

    pub(crate) fn queue(&self) -> &str {
        self.header("sendoff-queue")
    }

    pub(crate) fn key(&self) -> &str {
        self.header("sendoff-ordering-key")
    }

    pub(crate) fn attempt(&self) -> u32 {
        self.header("sendoff-attempt").parse().unwrap()
    }

    /// The body, as [`Session::enqueue_numbers`](super::Session::enqueue_numbers) wrote it.
    pub(crate) fn number(&self) -> usize {
        self.body.parse().unwrap()
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// Closed until a test opens it. It holds replies, or tells a script that things have changed.
#[derive(Clone, Default)]
pub(crate) struct Gate(watch::Sender<bool>);

impl Gate {
    pub(crate) fn open(&self) {
        self.0.send_replace(true);
    }

    pub(crate) fn is_open(&self) -> bool {
        *self.0.borrow()
    }
}

/// What a script answers.
#[derive(Default)]
pub(crate) struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    delay: Duration,
    gate: Option<Gate>,
    forgets_body: bool,
}

impl Reply {
    pub(crate) fn status(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub(crate) fn ok() -> Self {
        Self::status(200)
    }

    /// 503 if `fails`, or else 200.
    pub(crate) fn failing_if(fails: bool) -> Self {
        Self::status(if fails { 503 } else { 200 })
    }

    /// Closes the connection with no answer.
    pub(crate) fn hang_up() -> Self {
        Self::status(0)
    }

    /// Keeps the connection open with no answer.
    pub(crate) fn never() -> Self {
        Self::hang_up().when(&Gate::default())
    }

    pub(crate) fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub(crate) fn body(self, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub(crate) fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Waits for the gate to be open.
    pub(crate) fn when(self, gate: &Gate) -> Self {
        Self { gate: Some(gate.clone()), ..self }
    }

    /// Records the request without its body, for a test that sends gigabytes.
    pub(crate) fn forgetting_the_body(self) -> Self {
        Self { forgets_body: true, ..self }
    }

    async fn send(self) -> io::Result<Response<Full<Bytes>>> {
        if let Some(gate) = &self.gate {
            _ = gate.0.subscribe().wait_for(|open| *open).await;
        }
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        // Status 0 cannot be built, and an error closes the connection.
        let head = Response::builder().status(self.status);
        let head = self.headers.iter().fold(head, |head, (name, value)| head.header(*name, value));
        head.body(self.body.into()).map_err(io::Error::other)
    }
}

/// Listens until it is dropped.
pub(crate) struct Receiver {
    /// As in `http://127.0.0.1:4711`. Every path is served.
    pub(crate) url: String,
    record: Arc<Mutex<Record>>,
    _runtime: Runtime,
}

struct Record {
    script: Box<dyn FnMut(&Arrival) -> Reply + Send>,
    arrivals: Vec<Arc<Arrival>>,
    seen: HashMap<String, usize>,
    /// The queue and key of each unanswered request.
    open: Vec<String>,
}

impl Receiver {
    /// Answers everything with 200.
    pub(crate) fn ok() -> Self {
        Self::new(|_| Reply::ok())
    }

    /// The script sees one request at a time, in order of arrival, and must not block.
    pub(crate) fn new(script: impl FnMut(&Arrival) -> Reply + Send + 'static) -> Self {
        let script = Box::new(script);
        let record = Record { script, arrivals: vec![], seen: HashMap::new(), open: vec![] };
        let record = Arc::new(Mutex::new(record));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(listen(listener, record.clone()));
        Self { url, record, _runtime: runtime }
    }

    /// A `[queues.NAME]` table that takes the topic `name` and posts here, with more `settings`.
    pub(crate) fn queue(&self, name: &str, settings: &str) -> String {
        format!("[queues.{name}]\ntopics = ['{name}']\nhttp.url = '{}'\n{settings}\n", self.url)
    }

    pub(crate) fn arrivals(&self) -> Vec<Arc<Arrival>> {
        self.record.lock().unwrap().arrivals.clone()
    }

    pub(crate) fn bodies(&self) -> Vec<String> {
        self.arrivals().iter().map(|arrival| arrival.body.clone()).collect()
    }

    pub(crate) fn count(&self) -> usize {
        self.record.lock().unwrap().arrivals.len()
    }

    /// How many requests are unanswered, with their connections still open.
    pub(crate) fn unanswered(&self) -> usize {
        self.record.lock().unwrap().open.len()
    }

    /// Waits for at least `count` requests, and returns all so far.
    #[track_caller]
    pub(crate) fn await_count(&self, count: usize) -> Vec<Arc<Arrival>> {
        eventually(&format!("{count} requests arrive"), || self.count() >= count);
        self.arrivals()
    }

    /// Waits for the first request with this body.
    #[track_caller]
    pub(crate) fn await_body(&self, body: &str) -> Arc<Arrival> {
        let find = || self.arrivals().into_iter().find(|arrival| arrival.body == body);
        eventually(&format!("{body:?} arrives"), || find().is_some());
        find().unwrap()
    }
}

async fn listen(listener: TcpListener, record: Arc<Mutex<Record>>) {
    loop {
        let (stream, record) = (TokioIo::new(listener.accept().await.unwrap().0), record.clone());
        let service = service_fn(move |request| answer(request, record.clone()));
        tokio::spawn(async move {
            auto::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await
        });
    }
}

async fn answer(
    request: Request<Incoming>,
    shared: Arc<Mutex<Record>>,
) -> io::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let mut headers = String::new();
    for (name, value) in &head.headers {
        _ = writeln!(headers, "{name}: {}", String::from_utf8_lossy(value.as_bytes()));
    }
    let mut arrival = Arrival {
        at: Instant::now(),
        method: head.method.to_string(),
        path: head.uri.path().to_owned(),
        query: head.uri.query().unwrap_or_default().to_owned(),
        headers,
        body: String::from_utf8_lossy(&body).into_owned(),
        repeats: 0,
        overlap: 0,
        key_overlap: 0,
        status: 0,
    };
    let line = format!("{} {}", arrival.queue(), arrival.key());
    let reply = {
        let mut record = shared.lock().unwrap();
        let seen = record.seen.entry(format!("{} {}", arrival.queue(), arrival.id())).or_default();
        arrival.repeats = std::mem::replace(seen, *seen + 1);
        arrival.overlap = record.open.len();
        if !arrival.key().is_empty() {
            arrival.key_overlap = record.open.iter().filter(|open| **open == line).count();
        }
        let reply = (record.script)(&arrival);
        arrival.status = reply.status;
        if reply.forgets_body {
            arrival.body = String::new();
        }
        record.arrivals.push(Arc::new(arrival));
        record.open.push(line.clone());
        reply
    };
    let _open = Open { record: shared, line };
    reply.send().await
}

/// A request is open until it is answered or its sender goes away.
struct Open {
    record: Arc<Mutex<Record>>,
    line: String,
}

impl Drop for Open {
    fn drop(&mut self) {
        let open = &mut self.record.lock().unwrap().open;
        let at = open.iter().position(|line| *line == self.line).unwrap();
        open.swap_remove(at);
    }
}

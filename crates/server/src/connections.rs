//! Accepting connections, and closing those that are slow or idle.

use std::{pin::pin, time::Duration};

use axum::{Router, serve::Listener};
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::timeout,
};
use tower::Service;

/// The most bytes in a request's line and headers.
const MAX_HEAD: usize = 64 << 10;
/// How long a new connection has to send its first request's headers.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may be idle after a reply. Load balancers usually close theirs sooner.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// How long an idle client has to close its connection, once it has been asked to.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The routes that a server answers with. Its clones share them.
#[derive(Clone)]
pub struct Routes(watch::Sender<Router>);

impl Routes {
    /// Answers every later request with `router`, also on the connections that are open.
    pub fn replace(&self, router: Router) {
        _ = self.0.send_replace(router);
    }
}

impl From<Router> for Routes {
    fn from(router: Router) -> Self {
        Self(watch::Sender::new(router))
    }
}

/// Serves HTTP/1.1 and HTTP/2 until `shutdown` completes, and then finishes the requests in progress.
pub async fn serve(listener: TcpListener, routes: impl Into<Routes>, shutdown: impl Future) {
    serve_among(1, listener, routes, shutdown).await;
}

/// As [`serve`], for one of several `listeners`, which get equal shares of the process's files for
/// clients. A crowd at one port then keeps nobody from another.
pub async fn serve_among(
    listeners: usize,
    mut listener: TcpListener,
    routes: impl Into<Routes>,
    shutdown: impl Future,
) {
    let routes = routes.into();
    let (mut open, stopping) = (JoinSet::new(), watch::Sender::new(()));
    let mut shutdown = pin!(async { drop(shutdown.await) });
    // Further clients wait to be accepted, so that they cannot use up the files that deliveries need.
    let most = sendoff::OpenFiles::raise().for_clients().div_ceil(listeners.max(1));
    loop {
        tokio::select! {
            (stream, _) = Listener::accept(&mut listener), if open.len() < most => {
                open.spawn(connection(stream, routes.clone(), stopping.subscribe()));
            }
            Some(_) = open.join_next() => {}
            () = &mut shutdown => break,
        }
    }
    drop((listener, stopping));
    while open.join_next().await.is_some() {}
}

/// Serves one connection. We time it ourselves, because hyper's timer covers only HTTP/1.1's
/// headers, and starts only at their first byte.
async fn connection(stream: TcpStream, routes: Routes, mut stopping: watch::Receiver<()>) {
    // HTTP/2 writes a reply in parts, and Nagle's algorithm would delay each until the last was
    // acknowledged.
    _ = stream.set_nodelay(true);
    let (count, mut active) = watch::channel(0);

    let service = service_fn(move |request| {
        let mut router = routes.0.borrow().clone();
        let (counted, answer) = (ActiveRequest::new(&count), router.call(request));
        async move { (answer.await, counted).0 }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEAD).http2().max_header_list_size(MAX_HEAD as u32);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = idle(&mut active, FIRST_REQUEST_TIMEOUT, IDLE_TIMEOUT) => {}
        _ = stopping.changed() => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = idle(&mut active, CLOSE_TIMEOUT, CLOSE_TIMEOUT) => {}
    }
}

/// Completes once the connection has been idle for `first` or, after any request, for `next`.
async fn idle(active: &mut watch::Receiver<usize>, first: Duration, next: Duration) {
    let mut limit = first;
    while active.wait_for(|&count| count == 0).await.is_ok()
        && matches!(timeout(limit, active.changed()).await, Ok(Ok(())))
    {
        limit = next;
    }
}

/// Counts a request until it is answered or abandoned.
struct ActiveRequest(watch::Sender<usize>);

impl ActiveRequest {
    fn new(count: &watch::Sender<usize>) -> Self {
        count.send_modify(|count| *count += 1);
        Self(count.clone())
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

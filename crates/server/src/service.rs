//! What the API and the console share.

use std::{sync::Arc, time::Duration};

use axum::Router;
use sendoff::{
    Database, Relay,
    access::{Caller, Role, Tokens},
    postgres::{Error, operations::AuditEntry},
};

use crate::{api, console, operations::Operations};

/// The statement timeout for requests.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// The statement timeout for operations.
const BULK_TIMEOUT: Duration = Duration::from_mins(5);

/// The API and the console of a relay. Clones share their connections and operations.
///
/// Readers' requests, operators' requests, enqueues and operations each have their own connections,
/// so that none can starve another, or the relay.
///
/// ```no_run
/// # async fn example(relay: sendoff::Relay) -> Result<(), Box<dyn std::error::Error>> {
/// let service = sendoff_server::Service::new(&relay, sendoff::access::Tokens::from_env()?);
/// let router = sendoff_server::router(&relay).merge(service.router());
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:8080").await?;
/// sendoff_server::serve(listener, router, sendoff::shutdown_signal()?).await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Service(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    relay: Relay,
    tokens: Tokens,
    database: Database,
    for_readers: Database,
    producing: Database,
    operations: Arc<Operations>,
}

impl Service {
    /// Creates the service. It does not connect until it is first used.
    pub fn new(relay: &Relay, tokens: Tokens) -> Self {
        let apart = |name, connections, limit| relay.database().apart(name, connections, limit);
        let bulk = apart("sendoff api operations", 2, BULK_TIMEOUT);
        Self(Arc::new(Inner {
            relay: relay.clone(),
            tokens,
            database: apart("sendoff api", 4, STATEMENT_TIMEOUT),
            for_readers: relay.database().for_readers("sendoff api read", 4, STATEMENT_TIMEOUT),
            producing: relay.database().apart_prepared("sendoff api enqueue", 8, STATEMENT_TIMEOUT),
            operations: Operations::new(relay, bulk),
        }))
    }

    /// The same service, with its connections and operations, for other tokens. Its routes need to
    /// [replace](crate::Routes::replace) the old ones.
    pub fn with_tokens(&self, tokens: Tokens) -> Self {
        Self(Arc::new(Inner { tokens, ..Inner::clone(&self.0) }))
    }

    /// The routes of the API and the console. There are none if no token is configured.
    pub fn router(&self) -> Router {
        if self.tokens().is_empty() {
            return Router::new();
        }
        api::router(self).merge(console::router(self))
    }

    /// A fallback that answers any other path with the console's page for one that does not exist.
    /// Merge it only into a router that has no fallback of its own.
    pub fn fallback(&self) -> Router {
        if self.tokens().is_empty() { Router::new() } else { console::fallback(self) }
    }

    pub(crate) fn tokens(&self) -> &Tokens {
        &self.0.tokens
    }

    /// The database, on the connections that serve operators' requests.
    pub(crate) fn database(&self) -> &Database {
        &self.0.database
    }

    /// The database as `caller` may see it. Any query that returns a failure's reason must use
    /// this, since readers may not see all of a reason.
    pub(crate) fn database_for(&self, caller: &Caller) -> &Database {
        if caller.may(Role::Operator) { &self.0.database } else { &self.0.for_readers }
    }

    pub(crate) fn operations(&self) -> &Arc<Operations> {
        &self.0.operations
    }

    /// Stops every running operation, and waits for them to end.
    pub async fn stop(&self) {
        self.0.operations.stop().await;
    }

    /// A page of the audit log and, if there are more entries, the `before` that gives the next page.
    pub(crate) async fn audit_page(
        &self,
        caller: &Caller,
        queue: Option<&str>,
        text: Option<&str>,
        before: Option<i64>,
        limit: u16,
    ) -> Result<(Vec<AuditEntry>, Option<i64>), Error> {
        // Fetch one extra entry to learn whether there is a next page.
        let mut entries =
            self.database_for(caller).search_audit_log(queue, text, before, limit + 1).await?;
        let has_more = entries.len() > usize::from(limit);
        entries.truncate(limit.into());
        let next = entries.last().filter(|_| has_more).map(|entry| entry.id);
        Ok((entries, next))
    }

    pub(crate) fn relay(&self) -> &Relay {
        &self.0.relay
    }

    pub(crate) fn producing(&self) -> &Database {
        &self.0.producing
    }
}

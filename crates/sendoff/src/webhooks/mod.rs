//! Webhooks for your customers: a queue that sends each message to the endpoints of its tenant.
//!
//! [`Webhooks`] is one such queue, and [`TenantWebhooks`] manages one tenant's endpoints in it.
//! `docs/webhooks.md` is the guide. To verify a request at its receiver, see `sendoff::webhook`.

mod batcher;
mod change;
mod deliveries;
mod destination;
mod directory;
mod endpoints;
mod keys;
mod portal;
mod portal_options;

use std::{fmt, sync::Arc, time::Duration};

use sendoff_core::{MAX_DURATION, Policy, Queue};
pub use sendoff_destinations::http::webhooks::Exposed;
use sendoff_destinations::http::{self, Trust, webhooks::WebhookSender};
pub use sendoff_postgres::operations::{
    DisabledReason, EndpointHealth, EndpointState,
    webhooks::{DeliveryFilter, WebhookDelivery, WebhooksError},
};
use sendoff_postgres::{
    Database,
    operations::{Actor, webhooks::EndpointScope},
};
use tokio::sync::Semaphore;

pub(crate) use self::destination::WebhookDestination;
use self::keys::Keys;
pub use self::{
    change::{EndpointChange, EndpointLimit, NewEndpoint},
    deliveries::{DeliveryDetail, Recovery, TestResult, WebhookRequest},
    endpoints::{CreatedEndpoint, WebhookEndpoint},
    keys::{EncryptionKey, InvalidKey},
    portal::{Portal, PortalLink},
    portal_options::{Logo, PortalOptions},
};
use crate::{OpenFiles, QueueBuilder};

type Result<T, E = WebhooksError> = std::result::Result<T, E>;

/// The statement timeout for managing endpoints.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// The most test events that a process sends at once for a queue.
const MAX_TESTS: usize = 64;
/// How many of its four connections may be looking up links, which anyone can ask for.
const MAX_LINK_LOOKUPS: usize = 2;
/// No connection is kept for another request while more than this many are open.
const MAX_KEPT_CONNECTIONS: usize = 4096;

/// The settings of `[queues.NAME.webhooks]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Encrypts the endpoints' URLs, secrets and headers.
    pub encryption_key: EncryptionKey,
    /// During a rotation, the other keys that endpoints may be encrypted with.
    pub other_keys: Vec<EncryptionKey>,
    /// The topic of the message that says that an endpoint has been disabled.
    pub endpoint_topic: Option<String>,
    /// An endpoint that does nothing but fail for this long is disabled. The default is five days.
    pub disable_after: Duration,
    /// The most endpoints that a tenant may have, up to 100. The default is 20.
    pub max_endpoints: u16,
    /// The parts of the envelope that customers are sent, besides its id, topic and payload.
    pub expose: Vec<Exposed>,
    /// Where customers reach the portal, like `https://hooks.example.com`.
    pub portal_url: Option<String>,
    /// How the portal presents itself.
    pub portal: PortalOptions,
    /// How to connect. Its `guard` lists the hosts that are allowed besides public `https://` ones.
    pub http: http::Options,
}

impl Options {
    /// The defaults, with this key.
    pub fn new(encryption_key: EncryptionKey) -> Self {
        Self {
            encryption_key,
            other_keys: Vec::new(),
            endpoint_topic: None,
            disable_after: Duration::from_hours(5 * 24),
            max_endpoints: 20,
            expose: Vec::new(),
            portal_url: None,
            portal: PortalOptions::default(),
            http: http::Options::default(),
        }
    }

    pub(crate) fn check(&self) -> Result<(), InvalidOptions> {
        let is_topic = |it: &String| (1..=255).contains(&it.len()) && !it.contains(['*', '\0']);
        let is_base = |url: &String| {
            !url.contains(['?', '#'])
                && url.parse::<http::Url>().is_ok_and(|it| !it.has_credentials())
        };
        let (field, problem) = if !self.endpoint_topic.iter().all(is_topic) {
            ("endpoint_topic", "must be one topic of 1 to 255 bytes, with no *")
        } else if self.disable_after.is_zero() || self.disable_after > MAX_DURATION {
            ("disable_after", "must be more than zero, and at most 100 years")
        } else if !(1..=100).contains(&self.max_endpoints) {
            ("max_endpoints", "must be from 1 to 100")
        } else if !self.portal_url.iter().all(is_base) {
            ("portal_url", "must be like \"https://hooks.example.com\", with no user or query")
        } else {
            return self.portal.check();
        };
        Err(InvalidOptions::Setting { field, problem })
    }
}

/// [`Options`] that cannot work.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidOptions {
    /// A setting is out of range.
    #[error("{field} {problem}")]
    Setting {
        /// The setting, as sendoff.toml spells it.
        field: &'static str,
        /// What it must be.
        problem: &'static str,
    },
    /// No HTTP client can be made.
    #[error(transparent)]
    Http(#[from] http::Error),
}

/// One webhooks queue: its keys, its HTTP client and its own connections to the database.
///
/// Give it to [`RelayBuilder::webhooks`](crate::RelayBuilder::webhooks) to deliver the queue. A process
/// that only manages endpoints needs no relay. Clones share everything.
#[derive(Clone)]
pub struct Webhooks(Arc<Inner>);

struct Inner {
    queue: String,
    options: Options,
    keys: Keys,
    sender: WebhookSender,
    database: Database,
    tests: Semaphore,
    link_lookups: Semaphore,
}

impl Webhooks {
    /// Prepares the queue of this name. It uses no network.
    pub fn new(database: &Database, queue: &str, options: Options) -> Result<Self, InvalidOptions> {
        options.check()?;
        let kept = (OpenFiles::raise().for_deliveries() / 2).min(MAX_KEPT_CONNECTIONS);
        let sender =
            WebhookSender::new(&options.http, options.expose.clone(), kept, &mut Trust::default())?;
        Ok(Self(Arc::new(Inner {
            queue: queue.into(),
            keys: Keys::new(&options.encryption_key, &options.other_keys),
            options,
            sender,
            database: database.apart("sendoff webhooks", 4, STATEMENT_TIMEOUT),
            tests: Semaphore::new(MAX_TESTS),
            link_lookups: Semaphore::new(MAX_LINK_LOOKUPS),
        })))
    }

    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.0.queue
    }

    /// Its settings.
    pub fn options(&self) -> &Options {
        &self.0.options
    }

    /// Begins to describe the queue, with the defaults of [`Policy::for_webhooks`].
    pub fn queue(&self) -> QueueBuilder {
        let (topics, start) = Default::default();
        Queue { name: self.name().into(), topics, start, policy: Policy::for_webhooks() }.into()
    }

    /// One tenant's endpoints. The audit log has `actor` for each change.
    pub fn tenant(&self, tenant: &str, actor: Actor) -> TenantWebhooks {
        let (database, queue) = (self.0.database.clone(), self.name().into());
        let scope = EndpointScope { database, queue, tenant: tenant.into(), actor };
        TenantWebhooks { webhooks: self.clone(), scope }
    }

    /// Whether it has every key that its endpoints are encrypted with, as `database` has them.
    pub(crate) async fn check_keys(
        &self,
        database: &Database,
    ) -> Result<Result<String, String>, sendoff_postgres::Error> {
        let (queue, held) = (self.name(), self.0.keys.ids());
        let used = database.endpoint_keys(queue).await?;
        Ok(match used.iter().find(|id| !held.contains(&id.as_str())) {
            None => Ok(format!("queue {queue:?} has the key of each of its endpoints")),
            Some(id) => Err(format!(
                "the encryption_key of queue {queue:?} lacks the key with the id {id}, so it cannot \
                 decrypt the endpoints that have that key: add it, or restore it"
            )),
        })
    }

    /// Encrypts every endpoint with the first key, and returns how many had another. Once every
    /// process encrypts with that key, the others can then be removed.
    pub async fn rekey(&self) -> Result<u64> {
        let (Inner { queue, keys, database, .. }, mut count) = (&*self.0, 0);
        loop {
            let mut rows = database.endpoints_to_rekey(queue, keys.ids()[0]).await?;
            if rows.is_empty() {
                return Ok(count);
            }
            for row in &mut rows {
                let secrets = keys.open(queue, row)?;
                keys.seal(queue, row, &secrets);
            }
            count += database.rekey_endpoints(&rows).await?;
        }
    }
}

impl fmt::Debug for Webhooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Webhooks").field("queue", &self.0.queue).finish_non_exhaustive()
    }
}

/// One tenant's endpoints, deliveries and portal links in one queue.
///
/// No id, cursor or filter that is passed to it reaches another tenant, and nothing that it returns
/// leads to one. So it can serve a request that the tenant makes.
#[derive(Clone, Debug)]
pub struct TenantWebhooks {
    webhooks: Webhooks,
    scope: EndpointScope,
}

impl TenantWebhooks {
    /// The queue's name.
    pub fn queue(&self) -> &str {
        &self.scope.queue
    }

    /// The tenant's name.
    pub fn tenant(&self) -> &str {
        &self.scope.tenant
    }

    /// How the queue's portal presents itself.
    pub fn portal_options(&self) -> &PortalOptions {
        &self.webhooks.options().portal
    }
}

fn invalid(field: &str, problem: impl fmt::Display) -> WebhooksError {
    WebhooksError::Invalid { field: field.into(), message: format!("{field}: {problem}") }
}

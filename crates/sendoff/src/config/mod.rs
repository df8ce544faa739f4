//! Reads sendoff.toml. `docs/configuration.md` is the reference of its keys.

mod bearer;
mod broker;
#[cfg(feature = "object-storage")]
mod bucket;
mod client;
mod destination;
mod digest;
mod document;
mod error;
#[cfg(feature = "google")]
mod google;
mod http;
mod issuer;
mod portal;
mod queue;
mod retention;
mod schedule;
mod setting;
mod tasks;
mod tls;
mod tokens;
mod webhooks;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use sendoff_core::{Archive, InvalidQueue, Limit, Queue, Retention, Schedule, Subject, validate};
use sendoff_destinations::{broker::Brokers, http::Trust, oidc::Issuer};
use sendoff_postgres::{Database, Schema};
use sendoff_relay::{DEFAULT_LEASE, DEFAULT_SHUTDOWN_GRACE, Endpoint};

use self::{
    destination::DestinationConfig,
    document::{Node, Table},
    error::{File, suggest},
    issuer::IssuerConfig,
    retention::ArchiveConfig,
    tokens::TokenConfig,
};
pub use self::{error::ConfigError, tasks::TasksConfig};
use crate::{Relay, RelayBuilder, access::Tokens, webhooks::Webhooks};

type Result<T, E = ConfigError> = std::result::Result<T, E>;

const KEYS: &[&str] = &[
    "schema",
    "lease",
    "shutdown_grace",
    "queues",
    "limits",
    "schedules",
    "retention",
    "oidc",
    "cloud_tasks",
    "tokens",
];

/// A checked sendoff.toml. It names secrets, and has not read them.
#[derive(Clone, Debug)]
pub struct Config {
    /// The PostgreSQL schema, if the file names one.
    pub schema: Option<Schema>,
    /// How long a dead relay keeps its work.
    pub lease: Duration,
    /// How long a stopping relay waits for what it has started.
    pub shutdown_grace: Duration,
    /// In the order of the file.
    pub queues: Vec<QueueConfig>,
    /// In the order of the file.
    pub limits: Vec<Limit>,
    /// In the order of the file. The database checks their values, as it stores them.
    pub schedules: Vec<Schedule>,
    /// The policy, if the file has `[retention]`.
    pub retention: Option<Retention>,
    /// What tasks may reach, if the file switches the Cloud Tasks API on.
    pub cloud_tasks: Option<TasksConfig>,
    archive: Option<ArchiveConfig>,
    issuer: Option<Arc<IssuerConfig>>,
    tokens: Vec<TokenConfig>,
    secret_files: Vec<PathBuf>,
}

/// One `[queues.NAME]` table.
#[derive(Clone, Debug)]
pub struct QueueConfig {
    /// Its topics and policy.
    pub queue: Queue,
    destination: DestinationConfig,
    written: digest::Written,
}

impl QueueConfig {
    /// Whether its messages go to standard output.
    pub fn is_stdout(&self) -> bool {
        matches!(self.destination, DestinationConfig::Stdout)
    }
}

impl Config {
    /// Reads and checks the file at `path`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::parse(&path, &read_file(path.as_ref())?)
    }

    /// Reads only the `schema` of the file at `path`, whatever is wrong with its other keys.
    pub fn load_schema(path: impl AsRef<Path>) -> Result<Option<Schema>> {
        let file = File::new(path.as_ref(), &read_file(path.as_ref())?);
        let document = document::parse(&file)?;
        // A misspelling of `schema` is an error, since ignoring it would act on the wrong schema.
        let typos = |node: &Node| strsim::damerau_levenshtein(&node.key().to_lowercase(), "schema");
        let nearest = document::entries(&file, &document).into_iter().min_by_key(typos);
        match nearest.filter(|node| typos(node) <= 2) {
            Some(node) if node.key() == "schema" => read_schema(node).map(Some),
            Some(node) => Err(node.place().error(unknown_key(node.key(), KEYS))),
            None => Ok(None),
        }
    }

    /// Checks `text`. Errors call it `name`, and relative paths in it start from the folder of `name`.
    pub fn parse(name: impl AsRef<Path>, text: &str) -> Result<Self> {
        let file = File::new(name.as_ref(), text);
        let document = document::parse(&file)?;
        let root = Table::root(&file, &document, KEYS)?;

        let schema = root.read("schema", read_schema)?;
        let lease = root.read("lease", read_lease)?.unwrap_or(DEFAULT_LEASE);
        let shutdown_grace =
            root.read("shutdown_grace", Node::duration)?.unwrap_or(DEFAULT_SHUTDOWN_GRACE);
        let limits = root.read_each("limits", queue::read_limit)?;
        let mut queues = root.read_each("queues", |node| queue::read(node, &limits))?;
        let issuer = root.read("oidc", IssuerConfig::read)?.map(Arc::new);
        for QueueConfig { destination, .. } in &mut queues {
            if let DestinationConfig::Http(http) = destination {
                http.bearer.iter_mut().try_for_each(|bearer| bearer.link(issuer.as_ref()))?;
            }
        }
        let cloud_tasks = root.read("cloud_tasks", |n| TasksConfig::read(n, issuer.as_ref()))?;
        let (retention, archive) = root.read("retention", retention::read)?.unzip();
        let archive = archive.flatten();

        let config = Self {
            schema,
            lease,
            shutdown_grace,
            queues,
            limits,
            schedules: root.read_each("schedules", schedule::read)?,
            retention,
            cloud_tasks,
            archive,
            issuer,
            tokens: root.read_each("tokens", TokenConfig::read)?,
            secret_files: document::entries(&file, &document)
                .into_iter()
                .flat_map(digest::secret_files)
                .collect(),
        };
        let valid = validate(&config.declarations(), &config.limits);
        valid.map(|()| config).map_err(|invalid| locate(&root, &invalid))
    }

    /// The queues' topics and policies, as [`Database::declare`] takes them.
    pub fn declarations(&self) -> Vec<Queue> {
        self.queues.iter().map(|config| config.queue.clone()).collect()
    }

    /// Reads the secrets and certificates, and builds the endpoint of each queue other than pulled and
    /// webhooks queues. It uses no network.
    pub fn endpoints(&self) -> Result<Vec<(String, Endpoint)>> {
        let (mut trust, mut brokers) = (Trust::default(), Brokers::default());
        let endpoint = |QueueConfig { queue, destination, .. }: &QueueConfig| {
            let endpoint = destination.connect(&mut trust, &mut brokers).transpose()?;
            Some(endpoint.map(|endpoint| (queue.name.clone(), endpoint)))
        };
        self.queues.iter().filter_map(endpoint).collect()
    }

    /// Reads the keys of the webhooks queue with this name, if the file has one. It uses no network.
    pub fn webhooks(&self, database: &Database, name: &str) -> Result<Option<Webhooks>> {
        match self.queues.iter().find(|it| it.queue.name == name).map(|it| &it.destination) {
            Some(DestinationConfig::Webhooks(config)) => config.connect(database, name).map(Some),
            _ => Ok(None),
        }
    }

    /// Reads the archive's secrets and builds it, if the file has one. It uses no network.
    pub fn archive(&self) -> Result<Option<Arc<dyn Archive>>> {
        self.archive.as_ref().map(ArchiveConfig::connect).transpose()
    }

    /// Reads the keys of the file's `[oidc]`, if it has one. Receivers need its
    /// [`documents`](Issuer::documents).
    pub fn issuer(&self) -> Result<Option<Issuer>> {
        self.issuer.as_deref().map(IssuerConfig::connect).transpose()
    }

    /// Reads the secrets of the file's `[tokens]`, and adds those to `others`.
    pub fn tokens(&self, others: Tokens) -> Result<Tokens> {
        self.tokens.iter().try_fold(others, |tokens, token| token.add_to(tokens))
    }

    /// The file's relay, to which more can be added. It reads the secrets, and uses no network.
    pub fn relay(&self, database: &Database) -> Result<RelayBuilder> {
        let relay = Relay::builder(database).lease(self.lease).shutdown_grace(self.shutdown_grace);
        let relay = relay.digests(self.destination_digests());
        let relay = self.limits.iter().cloned().fold(relay, RelayBuilder::limit);
        let relay = self.schedules.iter().cloned().fold(relay, RelayBuilder::schedule);
        let relay = self.retention.iter().cloned().fold(relay, RelayBuilder::retention);
        let relay = self.archive()?.into_iter().fold(relay, RelayBuilder::archive);
        let mut endpoints = BTreeMap::from_iter(self.endpoints()?);
        self.queues.iter().try_fold(relay, |relay, QueueConfig { queue, destination, .. }| {
            Ok(match (destination, endpoints.remove(&queue.name)) {
                (DestinationConfig::Webhooks(config), _) => {
                    relay.webhooks(queue.clone(), &config.connect(database, &queue.name)?)
                }
                (_, Some(to)) => relay.deliver(queue.clone(), to),
                (_, None) => relay.pull_by_workers(queue.clone()),
            })
        })
    }
}

fn read_file(path: &Path) -> Result<String> {
    fs::read_to_string(path).map_err(|error| ConfigError::unreadable(path, &error))
}

/// The error for a key that is not among `known`, with the table where it belongs if there is one.
fn unknown_key(key: &str, known: &[&str]) -> String {
    let tables = [
        ("at the top of the file, above every table", KEYS),
        ("in [queues.NAME]", queue::KEYS),
        ("in [queues.NAME.retry]", queue::RETRY_KEYS),
        ("in [queues.NAME.http]", http::KEYS),
        ("in [queues.NAME.http.oidc]", bearer::KEYS),
        ("in [oidc]", issuer::KEYS),
        ("in [retention]", retention::KEYS),
        ("in [retention.archive]", retention::ARCHIVE_KEYS),
        ("in [schedules.NAME]", &["cron", "timezone", "missed"]),
    ];
    match tables.into_iter().find(|(_, keys)| keys.contains(&key)) {
        Some((table, _)) => format!("unknown key {key:?} here; it belongs {table}"),
        None => format!("unknown key {key:?}; {}", suggest(key, known)),
    }
}

fn read_schema(node: Node) -> Result<Schema> {
    node.text()?.parse().map_err(|error| node.place().error(error))
}

fn read_lease(node: Node) -> Result<Duration> {
    let lease = node.duration()?;
    if lease < Duration::from_secs(1) {
        return Err(node.bad_value("must be at least 1s, or a relay cannot renew it in time"));
    }
    Ok(lease)
}

/// Points at the field at fault or, if it was left to its default, at the table around it.
fn locate(root: &Table, invalid: &InvalidQueue) -> ConfigError {
    let section = match invalid.subject {
        Subject::Queue => "queues",
        Subject::Limit => "limits",
    };
    let section = root.get(section).expect("what was checked came from this section");
    let path = [invalid.name.as_str()].into_iter().chain(invalid.field.split('.'));
    path.fold(section, |node, key| node.child(key).unwrap_or(node)).place().error(invalid)
}

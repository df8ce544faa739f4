//! The options that every command takes: which database, schema and file.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use miette::{IntoDiagnostic, Result, ensure, miette};
use sendoff::{
    Database, Relay, RelayBuilder, Schema, Target,
    config::{Config, TasksConfig},
};
use sendoff_cloud_tasks::CloudTasks;

use crate::{output::Format, traces};

const DEFAULT_CONFIG: &str = "sendoff.toml";

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Globals {
    /// The database, as psql takes it.
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
    /// The same database without its pooler, so that a message wakes an idle relay.
    #[arg(
        long,
        global = true,
        env = "SENDOFF_DIRECT_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    direct_url: Option<String>,
    /// The configuration file [default: sendoff.toml]
    #[arg(long, global = true, env = "SENDOFF_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The PostgreSQL schema [default: the file's, or sendoff]
    #[arg(long, global = true, env = "SENDOFF_SCHEMA", value_name = "NAME")]
    schema: Option<Schema>,
    #[command(flatten)]
    pub(crate) format: Format,
}

impl Globals {
    pub(crate) fn config(&self) -> Result<Config> {
        Ok(Config::load(self.config_path())?)
    }

    /// The configuration file, if there is one.
    pub(crate) fn config_if_any(&self) -> Result<Option<Config>> {
        self.has_config().then(|| self.config()).transpose()
    }

    /// The configuration file, which must give a relay something to deliver.
    pub(crate) fn relay_config(&self) -> Result<Config> {
        let config = self.config()?;
        ensure!(
            !config.queues.is_empty()
                || !config.schedules.is_empty()
                || config.cloud_tasks.is_some(),
            "{} has no queues, so a relay would deliver nothing; \
             add a [queues.NAME] table with topics and a destination",
            self.config_path().display()
        );
        Ok(config)
    }

    /// The digests of the file's destinations. There are none unless it is correct, and for this schema.
    pub(crate) fn destination_digests(&self) -> BTreeMap<String, String> {
        let is_ours = |config: &Config| {
            config.schema.iter().zip(&self.schema).all(|(written, given)| written == given)
        };
        let config = self.config_if_any().ok().flatten().filter(is_ours);
        config.map(|config| config.destination_digests()).unwrap_or_default()
    }

    pub(crate) fn schema(&self) -> Result<Schema> {
        match &self.schema {
            Some(schema) => Ok(schema.clone()),
            None if self.has_config() => {
                let help =
                    "only the schema's name is needed from the file: mend it, or pass --schema";
                let schema = Config::load_schema(self.config_path());
                Ok(schema.map_err(|error| miette!(help = help, "{error}"))?.unwrap_or_default())
            }
            None => Ok(Schema::default()),
        }
    }

    pub(crate) fn target(&self) -> Result<Target> {
        let help =
            "set DATABASE_URL or pass --database-url; `sendoff dev` starts a database to try";
        let url = self
            .database_url
            .as_ref()
            .ok_or_else(|| miette!(help = help, "no database was named"))?;
        Target::parse(url).into_diagnostic()
    }

    /// Connects, and checks the schema's version.
    pub(crate) async fn database(&self) -> Result<Database> {
        let database = self.unconnected()?;
        database.verify().await.into_diagnostic().map(|()| database)
    }

    /// Builds the configured relay, and the Cloud Tasks service if the file has one. It does not
    /// connect, so a missing secret fails before anything changes.
    pub(crate) fn relay(&self, config: &Config) -> Result<(Relay, Option<CloudTasks>)> {
        let (relay, tasks) = relay_builder(config, &self.unconnected()?)?;
        Ok((relay.build().into_diagnostic()?, tasks))
    }

    /// The database, without connecting to it.
    pub(crate) fn unconnected(&self) -> Result<Database> {
        let database = Database::new(self.target()?, self.schema()?);
        let Some(url) = self.direct_url.as_deref().filter(|url| !url.is_empty()) else {
            return Ok(database);
        };
        Ok(database.with_direct(Target::parse(url).map_err(|e| miette!("--direct-url: {e}"))?))
    }

    fn has_config(&self) -> bool {
        self.config.is_some() || self.config_path().exists()
    }

    pub(crate) fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG))
    }
}

/// A builder for the configured relay, and the Cloud Tasks service if the file configures one.
pub(crate) fn relay_builder(
    config: &Config,
    database: &Database,
) -> Result<(RelayBuilder, Option<CloudTasks>)> {
    let connect = |config: &TasksConfig| -> Result<_> {
        let tasks = config.connect(|options, trust| CloudTasks::new(database, options, trust))?;
        let tasks = tasks.allow_service_accounts(config.service_accounts.clone());
        Ok(tasks.allow_audiences(config.audiences.clone()))
    };
    let tasks = config.cloud_tasks.as_ref().map(connect).transpose()?;
    let relay = tasks.iter().fold(config.relay(database)?, |relay, it| it.dispatch_on(relay));
    Ok((traces::attach(relay)?, tasks))
}

//! `sendoff check`

use std::time::Duration;

use miette::Result;
use sendoff::{Checks, Database, Finding, Readiness, config::Config};
use sendoff_core::text::parse_duration;
use sendoff_destinations::http::Sender;
use sendoff_postgres::check_retention;
use tokio::time::Instant;

use crate::{globals::Globals, listen, output::table};

#[derive(clap::Args)]
pub(crate) struct Check {
    /// What has no answer within this time is unknown.
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_duration)]
    deadline: Duration,
}

impl Check {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let config = globals.relay_config();
        let (database, retention) = tokio::join!(
            self.check_database(globals, &config),
            self.check_retention(globals, &config),
        );
        let report = Checks::from([check_file(&config), database, retention].concat());
        globals.format.print(&report, |Checks { result, checks }| {
            let rows =
                checks.iter().map(|f| [f.check.into(), f.result.name().into(), f.reason.clone()]);
            format!("{}\n\n{}", table(&["check", "result", "reason"], rows), result.name())
        })?;
        // Exit code 2 is skipped, because clap uses it for a usage error.
        match report.result {
            Readiness::Ready => Ok(()),
            Readiness::Unsatisfied => std::process::exit(1),
            Readiness::Unknown => std::process::exit(3),
        }
    }

    async fn check_retention(&self, globals: &Globals, config: &Result<Config>) -> Vec<Finding> {
        let Ok(config) = config else { return Vec::new() };
        let (database, archive) = (globals.unconnected().ok(), config.archive());
        let (policy, deadline) = (config.retention.as_ref(), Instant::now() + self.deadline);
        let usable = archive.as_ref().ok().and_then(Option::as_deref);
        let mut findings = check_retention(database.as_ref(), policy, usable, deadline).await;
        findings.extend(archive.err().map(|error| Finding::new("archive", Err(error.to_string()))));
        findings
    }

    async fn check_database(&self, globals: &Globals, config: &Result<Config>) -> Vec<Finding> {
        if let Ok(Ok((relay, _))) = config.as_ref().map(|config| globals.relay(config)) {
            return relay.findings_for_operators(relay.database(), self.deadline).await;
        }
        match (globals.target(), globals.schema()) {
            (Ok(target), Ok(schema)) => {
                Database::new(target, schema).check(Instant::now() + self.deadline).await
            }
            (Err(error), _) => {
                let help = error.help().map(|help| format!(": {help}")).unwrap_or_default();
                vec![Finding::new("server", Err(format!("{error}{help}")))]
            }
            // The schema's name comes from the file, which could not be read.
            (_, Err(_)) => vec![Finding::unknown("server", "depends on the file check".into())],
        }
    }
}

fn check_file(config: &Result<Config>) -> Vec<Finding> {
    let config = match config {
        Ok(config) => config,
        Err(error) => {
            let secrets = Finding::unknown("secrets", "depends on the file check".into());
            return vec![Finding::new("file", Err(error.to_string())), secrets];
        }
    };
    let file = format!("queues: {}, limits: {}", config.queues.len(), config.limits.len());
    let sender = |options, trust: &mut _| Sender::new(&options, trust);
    let tasks = config.cloud_tasks.as_ref().map(|tasks| tasks.connect(sender)).transpose();
    let secrets = config.issuer().and(config.endpoints()).and(tasks);
    let secrets = secrets.map_err(Into::into).and_then(|_| listen::tokens(config));
    let secrets = secrets.map(|_| "every secret and certificate can be read".into());
    vec![
        Finding::new("file", Ok(file)),
        Finding::new("secrets", secrets.map_err(|e| e.to_string())),
    ]
}

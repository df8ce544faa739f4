//! `sendoff check`

use miette::Result;
use sendoff::{
    Database,
    config::Config,
    postgres::operations::{Finding, Readiness},
};
use serde_json::json;

use crate::{globals::Globals, output::table};

pub(super) async fn run(globals: &Globals) -> Result<()> {
    let config = globals.relay_config();
    let mut findings = check_file(&config);
    match globals.target() {
        Err(error) => {
            let help = error.help().map(|help| format!(": {help}")).unwrap_or_default();
            findings.push(Finding::new("server", Err(format!("{error}{help}"))));
        }
        Ok(target) => match globals.schema() {
            Ok(schema) => {
                let database = Database::new(target, schema);
                findings.extend(database.check().await);
                let usable = |f: &Finding| (f.check, f.result) == ("schema", Readiness::Ready);
                if let (Ok(config), true) = (&config, findings.iter().any(usable)) {
                    findings.extend(
                        database.check_queues(&config.declarations(), &config.limits).await,
                    );
                }
            }
            // The file names the schema.
            Err(_) => findings.push(Finding::unknown("server", "depends on the file check".into())),
        },
    }

    let result = findings.iter().map(|finding| finding.result).fold(Readiness::Ready, Ord::max);
    let report = json!({ "result": result, "checks": findings });
    globals.format.print(&report, |_| {
        let rows =
            findings.iter().map(|f| [f.check.into(), f.result.name().into(), f.reason.clone()]);
        format!("{}\n\n{}", table(&["check", "result", "reason"], rows), result.name())
    })?;
    // 2 is a mistake on the command line.
    match result {
        Readiness::Ready => Ok(()),
        Readiness::Unsatisfied => std::process::exit(1),
        Readiness::Unknown => std::process::exit(3),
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
    let secrets = config.endpoints().map(|_| "every secret and certificate can be read".into());
    vec![
        Finding::new("file", Ok(file)),
        Finding::new("secrets", secrets.map_err(|e| e.to_string())),
    ]
}

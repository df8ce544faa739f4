//! Peers that run in Node or Python, each from a script in `peers`.

use std::{
    fs,
    path::PathBuf,
    process::Stdio,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    sync::OnceCell,
};

use crate::{consumer::Consumer, run::Run, tools};

const CLIENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../clients");
const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");
/// The peers need a newer Node than many systems have, so that comes from npm too.
const NODE_PACKAGE: &str =
    r#"{"dependencies": {"node": "24.24.0"}, "allowScripts": {"node": true}}"#;

static NODE: OnceCell<PathBuf> = OnceCell::const_new();
static PYTHON: OnceCell<PathBuf> = OnceCell::const_new();

/// A script that follows `peers/protocol.js`.
pub(super) struct Script(pub(super) &'static str);

impl Script {
    pub(super) async fn migrate(&self, run: &Run<'_>, settings: Value) -> Result<()> {
        tools::output(&mut self.command(run, "migrate", settings).await?).await.map(drop)
    }

    pub(super) async fn work(&self, run: &Run<'_>, settings: Value) -> Result<Consumer> {
        Self::follow(run, &mut self.command(run, "work", settings).await?).await
    }

    /// Starts a `work` command, and gives the tally what it prints.
    pub(super) async fn follow(run: &Run<'_>, script: &mut Command) -> Result<Consumer> {
        let mut child = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let input = child.stdin.take();
        let mut lines =
            BufReader::new(child.stdout.take().context("no pipe from the worker")?).lines();
        let since = time(&lines.next_line().await?.context("the worker did not start")?)?;

        let tally = run.tally.clone();
        Ok(Consumer::spawn(since, async move |stop| {
            tokio::spawn(async move {
                stop.cancelled().await;
                drop(input);
            });
            while let Some(line) = lines.next_line().await? {
                let (number, at) =
                    line.split_once(' ').context("the worker printed a stray line")?;
                tally.record(number.parse()?, time(at)?);
            }
            let status = child.wait().await?;
            ensure!(status.success(), "the worker ended with {status}");
            Ok(())
        }))
    }

    pub(super) async fn command(
        &self,
        run: &Run<'_>,
        verb: &str,
        settings: Value,
    ) -> Result<Command> {
        let mut script = Command::new(match self.0.ends_with(".py") {
            true => PYTHON.get_or_try_init(fetch_python).await?,
            false => NODE.get_or_try_init(fetch_node).await?,
        });
        script.args([self.0, verb, &settings.to_string()]).current_dir(PEERS).kill_on_drop(true);
        script.env("DATABASE_URL", &run.database.url).env("NODE_ENV", "production");
        script.env("PYTHONPATH", format!("{CLIENTS}/python/src"));
        Ok(script)
    }
}

fn time(micros: &str) -> Result<SystemTime> {
    Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(micros.parse()?))
}

/// Installs the locked packages and Node, and returns Node's path.
async fn fetch_node() -> Result<PathBuf> {
    const QUIETLY: [&str; 3] = ["--prefer-offline", "--no-audit", "--no-fund"];
    let folder = tools::folder("node")?;
    fs::write(folder.join("package.json"), NODE_PACKAGE)?;
    tools::output(Command::new("npm").arg("install").args(QUIETLY).current_dir(&folder)).await?;
    // Installing Sendoff's own package builds it.
    for package in [PEERS, &format!("{CLIENTS}/typescript")] {
        tools::output(Command::new("npm").arg("ci").args(QUIETLY).current_dir(package)).await?;
    }
    Ok(folder.join("node_modules/node/bin/node"))
}

/// Installs the pinned packages in a virtual environment, and returns its Python's path.
async fn fetch_python() -> Result<PathBuf> {
    let folder = tools::folder("python")?;
    tools::output(Command::new("python3").args(["-m", "venv"]).arg(&folder)).await?;
    let mut pip = Command::new(folder.join("bin/pip"));
    tools::output(pip.args(["install", "--requirement", "requirements.txt"]).current_dir(PEERS))
        .await?;
    Ok(folder.join("bin/python"))
}

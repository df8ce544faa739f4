//! Peers that run in Node, each from a script in `peers`.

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

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");
/// The peers need a newer Node than many systems have, so that comes from npm too.
const NODE_PACKAGE: &str =
    r#"{"dependencies": {"node": "24.24.0"}, "allowScripts": {"node": true}}"#;

static NODE: OnceCell<PathBuf> = OnceCell::const_new();

/// A script that follows `peers/protocol.js`.
pub(super) struct Script(pub(super) &'static str);

impl Script {
    pub(super) async fn migrate(&self, run: &Run<'_>, settings: Value) -> Result<()> {
        tools::output(&mut self.command(run, "migrate", settings).await?).await.map(drop)
    }

    pub(super) async fn work(&self, run: &Run<'_>, settings: Value) -> Result<Consumer> {
        let mut script = self.command(run, "work", settings).await?;
        let mut node = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let input = node.stdin.take();
        let mut lines = BufReader::new(node.stdout.take().context("no pipe from Node")?).lines();
        let since = time(&lines.next_line().await?.context("the worker did not start")?)?;

        let tally = run.tally.clone();
        Ok(Consumer::spawn(since, async move |stop| {
            tokio::spawn(async move {
                stop.cancelled().await;
                drop(input);
            });
            while let Some(line) = lines.next_line().await? {
                let (number, at) = line.split_once(' ').context("Node printed a stray line")?;
                tally.record(number.parse()?, time(at)?);
            }
            let status = node.wait().await?;
            ensure!(status.success(), "the worker ended with {status}");
            Ok(())
        }))
    }

    async fn command(&self, run: &Run<'_>, verb: &str, settings: Value) -> Result<Command> {
        let mut node = Command::new(NODE.get_or_try_init(fetch).await?);
        node.args([self.0, verb, &settings.to_string()]).current_dir(PEERS).kill_on_drop(true);
        node.env("DATABASE_URL", &run.database.url).env("NODE_ENV", "production");
        Ok(node)
    }
}

fn time(micros: &str) -> Result<SystemTime> {
    Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(micros.parse()?))
}

/// Installs the locked packages and Node, and returns Node's path.
async fn fetch() -> Result<PathBuf> {
    const QUIETLY: [&str; 3] = ["--prefer-offline", "--no-audit", "--no-fund"];
    let folder = tools::folder("node")?;
    fs::write(folder.join("package.json"), NODE_PACKAGE)?;
    tools::output(Command::new("npm").arg("install").args(QUIETLY).current_dir(&folder)).await?;
    tools::output(Command::new("npm").arg("ci").args(QUIETLY).current_dir(PEERS)).await?;
    Ok(folder.join("node_modules/node/bin/node"))
}

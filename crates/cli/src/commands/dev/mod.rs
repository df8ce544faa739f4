//! `sendoff dev`

mod built_in;
mod receiver;
mod shop;
mod welcome;

use std::{convert::Infallible, future::pending, net::SocketAddr, path::PathBuf, time::Duration};

use clap::builder::FalseyValueParser;
use futures_util::future::OptionFuture;
use miette::{IntoDiagnostic, Result};
use sendoff::{
    Database, State, Target,
    access::{Role, Tokens},
    postgres::operations::Filter,
};
use sendoff_devdb::Server;
use sendoff_postgres::operations::{Gap, TailEvent};
use tokio::net::TcpListener;

use self::{built_in::Accept, welcome::Welcome};
use super::tail;
use crate::{
    globals::{Globals, relay_builder},
    listen::{Listening, Site},
    output::note,
    reload::Reloader,
    signals,
    watcher::Watcher,
};

/// How often it looks whether the file has been saved.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Dev {
    /// Add a small shop with tenants, a schedule, and a receiver that leaves something to fix in the console.
    #[arg(long, conflicts_with = "json")]
    demo: bool,
    /// Where the database keeps its data between runs.
    #[arg(long, value_name = "FOLDER", default_value_os_t = sendoff_devdb::default_dir())]
    dir: PathBuf,
    /// The port on loopback of the console and the API [default: any free one]
    #[arg(long, value_name = "PORT")]
    listen: Option<u16>,
    /// Fail if PostgreSQL is missing, instead of installing it with apt. --json implies this.
    #[arg(long, env = "SENDOFF_NO_INSTALL", value_parser = FalseyValueParser::new())]
    no_install: bool,
}

impl Dev {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let mut watcher = Watcher::new(globals.config_path());
        let (file, schema) = (globals.config_if_any()?, globals.schema()?);
        // Whoever asks for JSON is a program, with nobody watching to answer sudo.
        if !self.no_install && !globals.format.json {
            sendoff_devdb::install_if_missing().into_diagnostic()?;
        }
        let shutdown = signals::shutdown_or_hangup()?;
        note(format!("Starting PostgreSQL in {}", self.dir.display()));
        let server = Server::open(&self.dir).start().into_diagnostic()?;
        // Ignore the user's PG* variables, which describe some other server.
        let target = Target::parse_with_env(&server.url(), |_| None).into_diagnostic()?;
        let database = Database::new(target.clone(), schema.clone());
        database.migrate().await.into_diagnostic()?;

        let prints = file.is_none();
        let listener =
            OptionFuture::from(self.demo.then(|| TcpListener::bind("127.0.0.1:0"))).await;
        let listener = listener.transpose().into_diagnostic()?;
        let receiver =
            listener.as_ref().map(TcpListener::local_addr).transpose().into_diagnostic()?;
        let mut config = built_in::with_file(file, receiver)?;
        watcher.also_watch(config.secret_files());
        built_in::remove_unused(&database, &config).await?;
        let queues = config.queues.iter().map(|config| config.queue.name.clone()).collect();
        let printed =
            (prints && !self.demo && !globals.format.json).then(|| config.queues.remove(0).queue);
        let (mut relay, tasks) = relay_builder(&config, &database)?;
        if let Some(queue) = printed {
            relay = relay.deliver(queue, Accept);
        }
        let relay = relay.build().into_diagnostic()?;
        let token = random_token()?;
        let tokens = Tokens::from_env().into_diagnostic()?;
        let tokens = token.parse().and_then(|token| tokens.with("dev", Role::Operator, token));
        let address = format!("127.0.0.1:{}", self.listen.unwrap_or(0));
        let site = Site::new(&relay, tokens.into_diagnostic()?);
        let listening = Listening::bind(&address, site.clone(), site.read(&config, tasks)?).await?;
        let reloader = Reloader::new(globals, &config, &relay, Some(site))?;
        let has_tasks = config.cloud_tasks.is_some();
        let welcome = Welcome::new(&server, &schema, queues, listening.address, token, has_tasks);
        relay.declare().await.into_diagnostic()?;
        let events = tail::start(&database, None, Filter::default(), true).await?;
        globals.format.print(&welcome, |welcome| welcome.text(prints, self.demo))?;

        // On shutdown the shop stops first, then the relay, and then the receiver that it sends to.
        let mut ended = Ok(());
        let until = async {
            let shop = async {
                if self.demo {
                    shop::run(&target, &schema, &welcome).await
                } else {
                    pending().await
                }
            };
            tokio::select! {
                () = shutdown => {}
                Err(error) = shop => ended = Err(error),
                never = follow_file(globals, &database, receiver, reloader, watcher) => match never {},
            }
        };
        let is_users = |gap: &Gap| ![built_in::PRINT, built_in::DEMO].contains(&&*gap.queue);
        // The shop says what it enqueues.
        let is_news = |it: &TailEvent| {
            it.queue.as_deref() != Some(built_in::DEMO) || it.state != State::Pending.name()
        };
        let printing = async {
            if !globals.format.json {
                // With nowhere to print, there is still a relay to run.
                _ = tail::follow(events, globals.format, is_users, is_news).await;
            }
            pending::<Infallible>().await
        };
        tokio::select! {
            never = printing => match never {},
            counts = listening.serve_during(1, relay.run(until)) => counts.into_diagnostic().and(ended)?,
            Some(()) = OptionFuture::from(listener.map(receiver::run)) => {}
        }
        drop(server);
        note(format!("PostgreSQL has stopped. Its data stays in {}", self.dir.display()));
        Ok(())
    }
}

/// Reloads whenever the file or one of its secrets is saved.
async fn follow_file(
    globals: &Globals,
    database: &Database,
    receiver: Option<SocketAddr>,
    mut reloader: Reloader<'_>,
    mut watcher: Watcher,
) -> Infallible {
    loop {
        watcher.changed(WATCH_INTERVAL).await;
        let next = async {
            let config = built_in::with_file(Some(globals.config()?), receiver)?;
            watcher.also_watch(config.secret_files());
            let next = reloader.prepare(&config)?;
            built_in::remove_unused(database, &config).await.map(|()| next)
        };
        let next = next.await;
        reloader.reload(next).await;
    }
}

fn random_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).into_diagnostic()?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

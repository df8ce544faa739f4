//! `sendoff serve`

use std::{convert::Infallible, time::Duration};

use miette::{IntoDiagnostic, Result};
use sendoff::{Relay, State, access::Tokens, config::Config};
use sendoff_cloud_tasks::CloudTasks;
use tokio::{net::TcpListener, signal::unix::Signal};

use crate::{
    globals::Globals,
    listen::{self, Listening, Site},
    output::note,
    reload::Reloader,
    signals,
    watcher::Watcher,
};

/// How often a relay looks whether its file has changed, to tell operators that it needs a reload.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// Serve health, metrics and public keys and, with a token in SENDOFF_TOKEN, the console and the
    /// API. ADDR is a port on loopback, 8080 if it is left out, or a host and port. Port 0 takes any free port.
    #[arg(long, env = "SENDOFF_LISTEN", value_name = "ADDR", num_args = 0..=1,
        default_missing_value = "8080", value_parser = listen::address)]
    listen: Option<String>,
    /// Serve the customers' portal, and nothing else, on another port. ADDR is as for --listen.
    #[arg(long, env = "SENDOFF_PORTAL_LISTEN", value_name = "ADDR", value_parser = listen::address)]
    portal_listen: Option<String>,
}

impl Serve {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (hangups, mut watcher) = (signals::hangups()?, Watcher::new(globals.config_path()));
        let config = globals.relay_config()?;
        watcher.also_watch(config.secret_files());
        let (relay, tasks) = globals.relay(&config)?;
        // Refuse an unusable signing key at startup, even if this relay would never use it.
        config.issuer()?;
        let listening = match &self.listen {
            Some(address) => Some(bind(address, &relay, &config, tasks).await?),
            None => None,
        };
        let portal = match &self.portal_listen {
            Some(address) => Some(bind_portal(address).await?),
            None => None,
        };
        let site = listening.as_ref().map(|listening| listening.site.clone());
        let reloader = Reloader::new(globals, &config, &relay, site)?;
        relay.declare().await.into_diagnostic()?;
        let shutdown = signals::shutdown()?;
        tracing::info!(queues = config.queues.len(), "relaying");
        let work = relay.run(async {
            tokio::select! {
                () = shutdown => {}
                never = follow_file(globals, reloader, hangups, watcher) => match never {},
            }
        });
        let listeners = usize::from(listening.is_some()) + usize::from(portal.is_some());
        let work = Box::pin(async {
            match listening {
                Some(listening) => listening.serve_during(listeners, work).await,
                None => work.await,
            }
        });
        let counts = match portal {
            Some(listener) => {
                let routes = sendoff_server::portal(&relay).into();
                listen::serve_during(listeners, listener, routes, work, async {}).await
            }
            None => work.await,
        };
        let counts = counts.into_diagnostic()?;
        tracing::info!(delivered = counts[State::Delivered], "stopped");
        Ok(())
    }
}

/// Reloads at each SIGHUP. Until then, it only reports that the file has changed.
async fn follow_file(
    globals: &Globals,
    mut reloader: Reloader<'_>,
    mut hangups: Signal,
    mut watcher: Watcher,
) -> Infallible {
    loop {
        let reloads = tokio::select! {
            Some(()) = hangups.recv() => true,
            () = watcher.changed(WATCH_INTERVAL) => false,
        };
        let config = globals.relay_config().inspect(|it| watcher.also_watch(it.secret_files()));
        if reloads {
            reloader.reload(config.and_then(|config| reloader.prepare(&config))).await;
        } else if let Ok(config) = config {
            reloader.compare(&config);
        }
    }
}

async fn bind(
    address: &str,
    relay: &Relay,
    config: &Config,
    tasks: Option<CloudTasks>,
) -> Result<Listening> {
    let site = Site::new(relay, Tokens::from_env().into_diagnostic()?);
    let access = site.read(config, tasks)?;
    let is_closed = access.tokens.is_empty();
    let listening = Listening::bind(address, site, access).await?;
    note(format!("Listening on http://{}", listening.address));
    if is_closed {
        tracing::info!("the console and the API are off until SENDOFF_TOKEN is set");
    }
    Ok(listening)
}

async fn bind_portal(address: &str) -> Result<TcpListener> {
    let (listener, address) = listen::bind("--portal-listen", address).await?;
    note(format!("The portal is on http://{address}/portal"));
    Ok(listener)
}

//! The subcommands, a file each.

mod apply;
mod audit;
mod check;
mod completions;
mod debounce;
mod dev;
mod enqueue;
mod messages;
mod migrate;
mod prune;
mod queues;
mod run_once;
mod schedules;
mod serve;
mod status;
mod tail;
mod tenants;
mod webhooks;

use miette::Result;

use crate::globals::Globals;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start a private PostgreSQL with the schema and a relay, to try things on.
    Dev(dev::Dev),
    /// Install or upgrade the schema.
    Migrate(migrate::Migrate),
    /// Run a relay for the queues in the configuration file.
    Serve(serve::Serve),
    /// Deliver what is due, starting only what can finish within a budget, and exit.
    RunOnce(run_once::RunOnce),
    /// Make the database's queues, topics, limits, schedules and retention exactly those of the configuration file.
    Apply(apply::Apply),
    /// Say whether the file, the server, the role and the schema are ready.
    Check(check::Check),
    /// Enqueue one message, or a JSON Lines file.
    Enqueue(enqueue::Enqueue),
    /// Add a call to a burst, which gives one message with the last call's payload.
    Debounce(debounce::Debounce),
    /// Count each queue's messages by state.
    Status,
    /// List, pause, slow, purge and delete queues.
    #[command(subcommand)]
    Queues(queues::Queues),
    /// List tenants with their backlogs, worst first.
    Tenants(tenants::Tenants),
    /// List, pause, run and delete schedules.
    #[command(subcommand)]
    Schedules(schedules::Schedules),
    /// List and manage the endpoints of webhooks queues.
    #[command(subcommand)]
    Webhooks(webhooks::Webhooks),
    /// Find messages, and replay, drop, erase or settle them.
    #[command(subcommand)]
    Messages(messages::Messages),
    /// Print messages and their outcomes as they happen.
    Tail(tail::Tail),
    /// Remove what is past retention now, and free its space. Relays also do this by themselves.
    Prune(prune::Prune),
    /// Show what operators have done, newest first.
    Audit(audit::Audit),
    /// Print a completion script for a shell.
    Completions(completions::Completions),
}

impl Command {
    pub(crate) async fn run(self, globals: &Globals) -> Result<()> {
        match self {
            Self::Dev(command) => command.run(globals).await,
            Self::Migrate(command) => command.run(globals).await,
            Self::Serve(command) => command.run(globals).await,
            Self::RunOnce(command) => command.run(globals).await,
            Self::Apply(command) => command.run(globals).await,
            Self::Check(command) => command.run(globals).await,
            Self::Enqueue(command) => command.run(globals).await,
            Self::Debounce(command) => command.run(globals).await,
            Self::Status => status::run(globals).await,
            Self::Queues(command) => command.run(globals).await,
            Self::Tenants(command) => command.run(globals).await,
            Self::Schedules(command) => command.run(globals).await,
            Self::Webhooks(command) => command.run(globals).await,
            Self::Messages(command) => command.run(globals).await,
            Self::Tail(command) => command.run(globals).await,
            Self::Prune(command) => command.run(globals).await,
            Self::Audit(command) => command.run(globals).await,
            Self::Completions(command) => command.run(),
        }
    }
}

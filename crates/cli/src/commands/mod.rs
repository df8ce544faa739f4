//! The subcommands, a file each.

mod migrate;
mod serve;

use miette::Result;

use crate::globals::Globals;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Install or upgrade the schema.
    Migrate(migrate::Migrate),
    /// Run a relay for the queues in the configuration file.
    Serve,
}

impl Command {
    pub(crate) async fn run(self, globals: &Globals) -> Result<()> {
        match self {
            Self::Migrate(command) => command.run(globals).await,
            Self::Serve => serve::run(globals).await,
        }
    }
}

//! `sendoff migrate`

use std::io::Write;

use miette::{IntoDiagnostic, Result};
use sendoff::{Database, postgres::VERSION};

use crate::globals::Globals;

#[derive(clap::Args)]
pub(crate) struct Migrate {
    /// Print the SQL for another migration tool to run in one transaction, and change nothing.
    #[arg(long)]
    print: bool,
}

impl Migrate {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let schema = globals.schema()?;
        let text = if self.print {
            schema.migration_sql(0)
        } else {
            let database = Database::new(globals.target()?, schema.clone());
            match database.migrate().await.into_diagnostic()? {
                0 => format!("Installed schema {schema} at version {VERSION}.\n"),
                found @ VERSION.. => {
                    format!("Schema {schema} is up to date, at version {found}.\n")
                }
                found => format!("Upgraded schema {schema} from version {found} to {VERSION}.\n"),
            }
        };
        std::io::stdout().write_all(text.as_bytes()).into_diagnostic()
    }
}

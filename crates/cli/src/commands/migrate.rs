//! `sendoff migrate`

use miette::{IntoDiagnostic, Result};
use sendoff::{Database, postgres::VERSION};
use serde_json::json;

use crate::{globals::Globals, output};

#[derive(clap::Args)]
pub(crate) struct Migrate {
    /// Print the SQL for another migration tool to run in one transaction, and change nothing.
    #[arg(long)]
    print: bool,
}

impl Migrate {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let schema = globals.schema()?;
        if self.print {
            return output::print(schema.migration_sql(0));
        }
        let database = Database::new(globals.target()?, schema.clone());
        let found = database.migrate().await.into_diagnostic()?;
        let versions = json!({ "found": found, "version": found.max(VERSION) });
        globals.format.print(&versions, |_| match found {
            0 => format!("Installed schema {schema} at version {VERSION}."),
            VERSION.. => format!("Schema {schema} is up to date, at version {found}."),
            _ => format!("Upgraded schema {schema} from version {found} to {VERSION}."),
        })
    }
}

//! `sendoff completions`

use clap::CommandFactory;
use clap_complete::{Shell, generate};
use miette::Result;

use crate::{Cli, output};

#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell that will read the script.
    shell: Shell,
}

impl Completions {
    pub(super) fn run(self) -> Result<()> {
        let mut script = Vec::new();
        generate(self.shell, &mut Cli::command(), "sendoff", &mut script);
        output::print(script)
    }
}

//! Installs PostgreSQL for someone who has asked for that. Starting a server never does.

use std::io;
use std::process::{Command, Stdio};

use crate::binaries::{self, SUPPORTED};
use crate::error::{At, Error};

const SCRIPT: &str = concat!(include_str!("apt.sh"), "install_postgresql \"$@\"");

/// Installs PostgreSQL's programs with apt, as root or through sudo, unless a supported version is
/// installed or `SENDOFF_PG_BIN` is set. It says so on stderr first, and creates no system cluster.
///
/// Where that is not possible, or fails, the error says how to install them by hand.
pub fn install_if_missing() -> Result<(), Error> {
    if matches!(binaries::find_version(None), Ok(None)) {
        // It stays in this process group, so that sudo can ask for a password and Ctrl-C reaches it.
        Command::new("/bin/sh")
            .args(["-euc", SCRIPT, "sendoff-devdb"])
            .args(SUPPORTED.rev().map(|major| major.to_string()))
            .stdin(Stdio::null())
            .stdout(io::stderr())
            .status()
            .at("/bin/sh")?;
    }
    binaries::find_version(None)?.map(drop).ok_or_else(binaries::not_installed)
}

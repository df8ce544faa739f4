//! `sendoff-devdb [FOLDER]` starts a private PostgreSQL with no schema and prints its URL.
//! It runs until its standard input closes. Without a folder, the data is temporary.
//!
//! `sendoff-devdb --install` installs PostgreSQL if it is missing, and starts nothing.

use std::ffi::OsString;
use std::process::ExitCode;
use std::{env, io};

use sendoff_devdb::{Error, Server, install_if_missing};

fn main() -> ExitCode {
    let result = match env::args_os().nth(1) {
        Some(option) if option == "--install" => install_if_missing(),
        folder => serve(folder),
    };
    result
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn serve(folder: Option<OsString>) -> Result<(), Error> {
    let server = folder.map_or_else(Server::temporary, Server::open).start()?;
    println!("{}", server.url());
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    Ok(())
}

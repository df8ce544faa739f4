//! `sendoff-devdb [FOLDER]` starts a private PostgreSQL with no schema and prints its URL.
//! It runs until its standard input closes. Without a folder, the data is temporary.

use std::process::ExitCode;
use std::{env, io};

use sendoff_devdb::Server;

fn main() -> ExitCode {
    match env::args_os().nth(1).map_or_else(Server::temporary, Server::open).start() {
        Ok(server) => {
            println!("{}", server.url());
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

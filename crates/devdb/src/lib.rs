//! A private PostgreSQL server for development, tests and benchmarks. This crate is internal.
//!
//! ```
//! use sendoff_devdb::Server;
//!
//! let server = Server::temporary().setting("fsync", "off").start()?;
//! assert!(server.url().ends_with("/sendoff"));
//! assert_eq!(server.psql("sendoff", "show fsync")?, "off");
//! # Ok::<(), sendoff_devdb::Error>(())
//! ```
//!
//! The server listens on 127.0.0.1 only and asks for a generated password. It stops when its
//! [`Server`] is dropped or this process dies, even by `kill -9`. Ctrl-C does not reach it.
//!
//! It runs from installed binaries, version 14 to 18: those in the folder that `SENDOFF_PG_BIN`
//! names, or else the first on `PATH`, from `pg_config` or in a package manager's usual folder.
//! PostgreSQL refuses to run as root, so for root it runs as `postgres` or `nobody` (Linux only).
//! Only [`install_if_missing`] installs anything.

mod binaries;
mod error;
mod folder;
mod install;
mod process;
mod server;
#[cfg(feature = "testing")]
pub mod testing;

pub use error::Error;
pub use folder::default_dir;
pub use install::install_if_missing;
pub use server::{Builder, Server};

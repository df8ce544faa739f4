//! For tests: one server for each test binary, a database for each test, and a [`Standby`], a
//! [`PgBouncer`] and a faulty [`Proxy`] to put around a server.
//!
//! ```
//! use sendoff_devdb::testing::fresh_database;
//!
//! assert_ne!(fresh_database(), fresh_database());
//! ```

#[cfg(feature = "brokers")]
pub mod brokers;
mod pgbouncer;
mod proxy;
mod standby;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Once};
use std::{env, fs};

use sendoff_schema::Schema;

pub use pgbouncer::PgBouncer;
pub use proxy::Proxy;
pub use standby::Standby;

use crate::{Error, Server};

/// This process's temporary server, started on first use. It goes when the process ends.
///
/// # Panics
///
/// If the server cannot start.
pub fn shared() -> &'static Server {
    static SERVER: LazyLock<Result<Server, Error>> = LazyLock::new(|| {
        Server::temporary().setting("fsync", "off").setting("max_connections", 300).start()
    });
    SERVER.as_ref().unwrap_or_else(|error| panic!("{error}"))
}

/// The URL of a new, empty database on the [`shared`] server.
///
/// # Panics
///
/// If the database cannot be created.
pub fn fresh_database() -> String {
    copy_of("template1")
}

/// As [`fresh_database`], with Sendoff's schema. It is a copy, which costs a third of an install.
///
/// # Panics
///
/// If the database cannot be created.
pub fn migrated_database() -> String {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let script = shared().dir().join("install.sql");
        fs::write(&script, Schema::default().migration_sql(0)).unwrap();
        shared().create_database("migrated").unwrap();
        shared().psql("migrated", &format!("\\include '{}'", script.display())).unwrap();
    });
    copy_of("migrated")
}

fn copy_of(template: &str) -> String {
    static CREATED: AtomicU32 = AtomicU32::new(0);
    let name = format!("test_{}", CREATED.fetch_add(1, Ordering::Relaxed));
    let created = shared().psql("postgres", &format!("create database {name} template {template}"));
    created.unwrap_or_else(|error| panic!("{error}"));
    shared().url_for(&name)
}

/// Finds a program in `first`, on `PATH` or in `/usr/sbin`.
pub fn installed(program: &str, first: Option<&str>) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = first.map(PathBuf::from).into_iter().chain(env::split_paths(&path));
    let mut files = dirs.chain(["/usr/sbin".into()]).map(|dir| dir.join(program));
    files.find(|file| file.is_file()).unwrap_or(program.into())
}

/// Replaces the port in one of [`Server`]'s URLs.
fn with_port(url: &str, port: u16) -> String {
    let (head, rest) = url.split_once("@127.0.0.1:").expect("a private server's URL");
    format!("{head}@127.0.0.1:{port}{}", rest.trim_start_matches(|c: char| c.is_ascii_digit()))
}

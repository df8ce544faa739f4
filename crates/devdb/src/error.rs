use std::io;
use std::path::{Path, PathBuf};

/// Why a private server could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No supported server is installed.
    #[error(
        "no PostgreSQL server, version 14 to 18, is installed: {install}, \
         or set SENDOFF_PG_BIN to the folder that holds initdb"
    )]
    NotInstalled {
        /// How to install one on this platform.
        install: &'static str,
    },
    /// `SENDOFF_PG_BIN` names a folder without a supported server.
    #[error(
        "SENDOFF_PG_BIN is {0:?}, which does not hold postgres, initdb and psql of version 14 to 18: \
         correct it or unset it"
    )]
    WrongBinDir(PathBuf),
    /// The data belongs to a major version that was not found.
    #[error(
        "{data:?} holds data of PostgreSQL {major}, and that version was not found: \
         install it, set SENDOFF_PG_BIN to its folder, or delete the data to start afresh"
    )]
    OtherVersion {
        /// The data directory.
        data: PathBuf,
        /// The version that wrote it.
        major: String,
    },
    /// Another process runs a server from the folder.
    #[error("another PostgreSQL is running from {0:?}: stop it, or choose another folder")]
    InUse(PathBuf),
    /// This process is root, and cannot hand the server to another account.
    #[error(
        "PostgreSQL does not run as root, and switching accounts needs Linux and a user called \
         postgres or nobody: run this as an ordinary user"
    )]
    Root,
    /// One of PostgreSQL's programs failed.
    #[error("{program} failed:\n{output}")]
    Failed {
        /// The program's name.
        program: &'static str,
        /// What it printed.
        output: String,
    },
    /// A file or program could not be used.
    #[error("cannot use {path:?}: {cause}")]
    Io {
        /// The file or program.
        path: PathBuf,
        /// What the operating system said.
        cause: io::Error,
    },
}

/// Names the path in an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { path: path.as_ref().to_owned(), cause })
    }
}

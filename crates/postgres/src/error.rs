//! What can go wrong outside a relay, each with its remedy.

use std::time::Duration;

use sendoff_core::InvalidQueue;

use crate::{ConnectError, Schema, VERSION};

/// Why a call on a [`Database`](crate::Database) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No connection could be made.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// A statement failed, or its connection did.
    #[error("{}", describe(.0))]
    Statement(tokio_postgres::Error),
    /// A statement got no answer.
    #[error("the database gave no answer within {0:?}")]
    Timeout(Duration),
    /// The schema's name cannot be used.
    #[error(
        "{0:?} cannot name Sendoff's schema: it needs one of its own, named with 1 to 50 lower-case letters, digits and underscores"
    )]
    SchemaName(String),
    /// The server is too old.
    #[error("the server is PostgreSQL {0}, and Sendoff needs 14 or later")]
    OldServer(i32),
    /// The schema has not been installed.
    #[error(
        "this database has no Sendoff schema named \"{0}\": run `sendoff migrate` to install it"
    )]
    SchemaMissing(Schema),
    /// The schema is older than this program.
    #[error("the schema is at version {0} and this program needs {VERSION}: run `sendoff migrate`")]
    SchemaOlder(i32),
    /// The schema has changed in a way that this program cannot follow.
    #[error(
        "the schema is at version {0}, which is newer than this program's {VERSION}: upgrade sendoff"
    )]
    SchemaNewer(i32),
    /// Queues cannot work, by themselves or together with those in the database.
    #[error(transparent)]
    Invalid(#[from] InvalidQueue),
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Statement(error)
    }
}

/// Leaves out the server's detail, which can quote a row.
fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(error), _) => {
            let hint = error.hint().map(|hint| format!(". {hint}")).unwrap_or_default();
            format!("{} (SQLSTATE {}){hint}", error.message(), error.code().code())
        }
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

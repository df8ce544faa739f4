//! What can go wrong outside a relay, each with its remedy.

use std::time::Duration;

use sendoff_core::{InvalidQueue, InvalidRetention, State};
use tokio_postgres::error::{DbError, SqlState};

use crate::{ConnectError, Schema, VERSION, operations::Moment};

const PRIVILEGES: &str = "Connect as the role that owns Sendoff's schema, or grant that role to this one. \
    `sendoff enqueue` needs only `select sendoff.grant_producer('ROLE')`, \
    and the first `sendoff migrate` needs CREATE on the database.";

const INCOMPLETE: &str = "The schema may be incomplete or of another version: `sendoff check` says which, with the remedy.";

const DISK_FULL: &str = "The database's disk is full. Retention must write a message's history before it frees \
    the payload, so make some room first: enlarge the disk, or drop or truncate another table. Then run `sendoff prune`.";

const STATEMENT_POOLING: &str = "Sendoff needs the pooler in transaction or session mode: \
    set its pool_mode, or connect to the server itself.";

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
    /// Tables, indexes or functions of the schema are not there.
    #[error(
        "the schema is incomplete, and lacks {first} ({count} objects in all): if it is being restored, let that finish; \
         if not, stop the relays and restore it again"
    )]
    SchemaIncomplete {
        /// One of them.
        first: String,
        /// How many.
        count: usize,
    },
    /// Every table but `migrations` has been emptied.
    #[error("the schema's tables have been emptied: run `sendoff migrate`, or start a relay")]
    SchemaEmptied,
    /// This table lacks a row that it starts with.
    #[error(
        "the schema has no rows in {1}: if it is being restored or copied, let that finish; \
         if not, run `select \"{0}\".repair()` as its owner"
    )]
    RowsMissing(Schema, String),
    /// This table has been emptied, and the others depend on what it had.
    #[error(
        "the schema has no rows in {0}: if it is being restored or copied, let that finish; if not, restore it \
         from a backup or, to give up its messages, empty all its tables but migrations"
    )]
    RowsLost(String),
    /// Queues cannot work, by themselves or together with those in the database.
    #[error(transparent)]
    Invalid(#[from] InvalidQueue),
    /// A tenant's name or setting cannot work.
    #[error("{message}")]
    InvalidTenant {
        /// The one at fault, such as `tenant` or `rate`.
        field: &'static str,
        /// The cause and the remedy.
        message: String,
    },
    /// A schedule cannot work.
    #[error("{message}")]
    InvalidSchedule {
        /// The field at fault, such as `cron`.
        field: String,
        /// The cause and the remedy, after the line if the schedule came from a file.
        message: String,
    },
    /// No schedule has this name.
    #[error("there is no schedule {0:?}; `sendoff schedules list` names them all")]
    NoSchedule(String),
    /// A retention policy is invalid.
    #[error(transparent)]
    InvalidRetention(#[from] InvalidRetention),
    /// No queue has this name.
    #[error("there is no queue {name:?}; {}", suggest(.nearest))]
    NoQueue {
        /// The name that was asked for.
        name: String,
        /// A queue with a name like it.
        nearest: Option<String>,
    },
    /// A queue cannot be deleted without force.
    #[error(
        "queue {queue:?} has undelivered messages ({count}): let it drain, purge it, or give them up with --force"
    )]
    Undelivered {
        /// The queue.
        queue: String,
        /// How many.
        count: i64,
    },
    /// A file lacks a queue that has a history, or has no queues, and `apply` was not forced.
    #[error(
        "nothing was changed, as the file lacks queue {0:?}, which would be deleted with its history: \
         correct the file, run `sendoff queues delete {0}`, or add --force"
    )]
    WouldDelete(String),
    /// No message has this id.
    #[error("there is no message with the id {0:?}")]
    NoMessage(String),
    /// The message exists, and the queue was never given it.
    #[error(
        "message {0:?} is not in this queue; `sendoff messages show` says which queues have it"
    )]
    NotInQueue(String),
    /// An operation does not apply to a message's state.
    #[error(
        "{subject} in state {state}, and {verb} takes only messages that are {needed}{}",
        if *.state == State::Unknown { "; settle an unknown outcome with `sendoff messages resolve`" } else { "" }
    )]
    WrongState {
        /// The start of the sentence, which names the message or the selector.
        subject: String,
        /// The state that it does not take.
        state: State,
        /// The operation.
        verb: &'static str,
        /// The states that it takes.
        needed: String,
    },
    /// Retention has removed what a replay would send.
    #[error(
        "retention has removed the payload of message {0:?}; if there is an archive, `sendoff enqueue` can read it back"
    )]
    Pruned(String),
    /// A replay names a message that is past its expiry.
    #[error(
        "message {0:?} is past its expiry, so it is never sent again; enqueue it anew or, except in a webhooks queue, replay it with --as-new"
    )]
    Expired(String),
    /// A message cannot be erased while its outcome is unknown.
    #[error(
        "message {id:?} is in state unknown in queue {queue:?}: settle it with `sendoff messages resolve`, and then erase it"
    )]
    Unresolved {
        /// The message.
        id: String,
        /// The queue.
        queue: String,
    },
    /// Unsorted or unrouted messages were asked of a queue, or of an operation.
    #[error(
        "unsorted and unrouted messages are in no queue: with no --queue, `messages list` selects them, and \
         `messages discard --state unrouted` drops the unrouted ones"
    )]
    Unqueued,
    /// A filter's time span ends before it begins.
    #[error("since ({since}) is later than until ({until}): swap them")]
    Backwards {
        /// Its start.
        since: Moment,
        /// Its end.
        until: Moment,
    },
    /// An operation was given no queue.
    #[error(
        "name the queue with --queue; only erasing by id, and discarding unrouted messages by id or with --state unrouted, need none"
    )]
    QueueNeeded,
    /// A change names a dry run that there never was, or that has expired.
    #[error("there is no dry run of that time; one lasts a day, so count again")]
    NoDryRun,
    /// An operation was given no reason.
    #[error("give a reason for the audit log, which on the command line is --reason")]
    ReasonNeeded,
    /// A selector matches no message.
    #[error("no message matches; `sendoff messages list` shows what there is")]
    NothingSelected,
    /// Copies under new ids would reach another queue too.
    #[error(
        "queue {queue:?} also takes topic {topic:?}, and would send the copies as new messages: leave out --as-new, or add --all-queues"
    )]
    TopicShared {
        /// The copies' topic.
        topic: String,
        /// The other queue.
        queue: String,
    },
    /// Copies under new ids would not reach the queue.
    #[error(
        "the queue no longer takes topic {0:?}, so copies would not reach it: leave out --as-new"
    )]
    TopicDropped(String),
    /// Copies under new ids would go to every endpoint of their tenants.
    #[error(
        "a webhooks queue would send each copy to all the endpoints of its tenant: replay under the same ids"
    )]
    CopiesFanOut,
    /// A batch could not be enqueued.
    #[error(transparent)]
    Enqueue(#[from] sendoff_client::EnqueueError),
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Statement(error)
    }
}

impl Error {
    /// Whether the server is down, starting or silent, as opposed to refusing.
    #[doc(hidden)]
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Connect(ConnectError::Unreachable { .. }) | Self::Timeout(_))
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.raised().is_some_and(is_disk_full)
    }

    /// What the server raised, if it refused a statement.
    pub(crate) fn raised(&self) -> Option<&DbError> {
        if let Self::Statement(error) = self { error.as_db_error() } else { None }
    }

    pub(crate) fn has_code(&self, code: &SqlState) -> bool {
        self.raised().is_some_and(|error| error.code() == code)
    }
}

/// A quota has no code of its own.
fn is_disk_full(error: &DbError) -> bool {
    *error.code() == SqlState::DISK_FULL || error.message().starts_with("could not extend file")
}

fn suggest(nearest: &Option<String>) -> String {
    match nearest {
        Some(name) => format!("did you mean {name:?}?"),
        None => "`sendoff queues list` names them all".into(),
    }
}

/// Leaves out the server's detail, which can quote a row.
fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(error), _) => {
            let hint = match *error.code() {
                SqlState::INSUFFICIENT_PRIVILEGE => Some(PRIVILEGES),
                SqlState::UNDEFINED_TABLE
                | SqlState::UNDEFINED_FUNCTION
                | SqlState::INVALID_SCHEMA_NAME => Some(INCOMPLETE),
                _ if is_disk_full(error) => Some(DISK_FULL),
                // PgBouncer gives all its errors one code.
                _ if error.message().contains("statement pooling") => Some(STATEMENT_POOLING),
                _ => error.hint(),
            };
            let hint = hint.map(|hint| format!(". {hint}")).unwrap_or_default();
            format!("{} (SQLSTATE {}){hint}", error.message(), error.code().code())
        }
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

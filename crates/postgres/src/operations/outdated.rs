//! Relays that do not run what the file says.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

use super::Moment;
use crate::{Database, Error};

/// The most queues that a sentence names.
const MAX_NAMED: usize = 5;

/// A running relay that has another destination than the file, or whose last reload failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct OutdatedRelay {
    /// Tells it from other relays of its name.
    pub id: String,
    /// Its name.
    pub name: String,
    /// The queues for which it has another destination, or other secrets.
    pub queues: Vec<String>,
    /// Why its last reload changed nothing.
    pub failed_reload: Option<FailedReload>,
}

/// A reload that changed nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct FailedReload {
    /// When it failed.
    pub at: Moment,
    /// The cause, with its line in the file.
    pub error: String,
}

impl OutdatedRelay {
    /// The first few of its [`queues`](Self::queues), for a sentence.
    pub fn queue_names(&self) -> String {
        let (named, others) = self.queues.split_at(self.queues.len().min(MAX_NAMED));
        match others.len() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }
}

/// Says what is wrong, and what to do.
impl fmt::Display for OutdatedRelay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "The relay {}", self.name)?;
        if !self.queues.is_empty() {
            write!(f, " has another destination than the file for {}", self.queue_names())?;
        }
        match &self.failed_reload {
            None => write!(f, ". Reload it with SIGHUP, or restart it."),
            Some(FailedReload { at, error }) => {
                let and = if self.queues.is_empty() { "" } else { ", and" };
                write!(f, "{and} could not reload at {at:.0}, so it runs as before: {error}")
            }
        }
    }
}

impl Database {
    /// The running relays that are outdated by their own account, or whose destinations do not have
    /// these digests.
    #[doc(hidden)]
    pub async fn outdated_relays(
        &self,
        digests: &BTreeMap<String, String>,
    ) -> Result<Vec<OutdatedRelay>, Error> {
        let sql = include_str!("../../sql/operations/outdated_relays.sql");
        self.read(sql, params![Json(digests) => JSONB]).await
    }
}

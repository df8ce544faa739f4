//! Which declaration is in force. A relay gives way to a later one while any relay runs with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{Declaration, Registration, Subject};
use crate::{
    Database, Error,
    operations::Change,
    pool::{PATIENCE, within},
    ticks::{Due, due_in},
};

const POLL: Duration = Duration::from_secs(2);

/// How a declaration ranks against the others in the database.
#[derive(Deserialize)]
pub(super) struct Precedence {
    /// Whether the database has it. It does not once the tables have been emptied.
    stored: bool,
    /// When a relay with another declaration last took a lease.
    last_joined: Option<i64>,
    /// The microseconds until any schedule is due.
    schedule_due_in: Option<u64>,
    #[serde(flatten)]
    pub(super) outranked: Outranked,
}

/// The parts of a declaration that later ones decide.
#[derive(Default, Deserialize)]
pub(super) struct Outranked {
    /// A later declaration has been applied, and so decides everything.
    applied: bool,
    /// The subjects that a running relay's later declaration decides.
    held: BTreeSet<String>,
}

impl Outranked {
    pub(super) fn covers(&self, subject: &Subject<'_>) -> bool {
        self.applied || self.held.contains(&subject.name())
    }

    pub(super) fn and(mut self, other: &Self) -> Self {
        self.held.extend(other.held.iter().cloned());
        self
    }

    /// Warns of each difference from the database that was not stored because it is outranked.
    pub(super) fn warn_about(&self, differences: impl IntoIterator<Item = Change>) {
        let why = match self.applied {
            true => "a later one has been applied; `sendoff apply` with this file goes back to it",
            false => "a running relay has a later one; this one takes effect once none has",
        };
        for change in differences {
            let subject = match &change {
                Change::DeleteQueue { .. } | Change::DeleteLimit { .. } => continue,
                Change::CreateLimit { limit } | Change::UpdateLimit { limit, .. } => {
                    Subject::Limit(limit)
                }
                Change::DeleteSchedule { .. } => continue,
                Change::CreateSchedule { schedule } | Change::UpdateSchedule { schedule, .. } => {
                    Subject::Schedule(schedule)
                }
                _ => change.queue().map_or(Subject::Retention, Subject::Queue),
            };
            if self.covers(&subject) {
                tracing::warn!(
                    change = change.to_string(),
                    "not changed, as this configuration is an earlier one: {why}"
                );
            }
        }
    }
}

/// What a running relay knew when it last declared.
#[derive(Default)]
struct LastSeen {
    /// The declaration was missing from the database, and has yet to be stored whole.
    missing: bool,
    last_joined: Option<i64>,
    /// When each subject was last seen to be held by a later declaration.
    held: BTreeMap<String, Instant>,
}

#[doc(hidden)]
impl Database {
    /// Stores a running relay's declaration again whenever that may change something, until it is
    /// dropped. That is after the tables have been emptied, after a relay with another declaration
    /// has joined, and once no relay has had a later one for `grace`, which must outlast a restart.
    ///
    /// It also ticks every schedule, since its regular statement says when the next one is due.
    pub async fn keep_declared(&self, declaration: &Declaration, grace: Duration) -> Infallible {
        let (due, heard) = watch::channel(None);
        tokio::select! {
            never = self.poll_declaration(declaration, grace, &due) => never,
            never = self.keep_ticking(heard) => never,
        }
    }

    async fn poll_declaration(
        &self,
        declaration: &Declaration,
        grace: Duration,
        due: &watch::Sender<Due>,
    ) -> Infallible {
        let (mut known, mut last_error) = (LastSeen::default(), None);
        loop {
            let looked =
                within(PATIENCE, self.declare_if_due(declaration, grace, &mut known, due)).await;
            // The relay itself reports a database that it cannot reach or use.
            let error = looked.err().filter(|error| matches!(error, Error::Invalid(_)));
            let error = error.map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("cannot store this relay's configuration again: {error}");
            }
            last_error = error;
            sleep(POLL).await;
        }
    }

    async fn declare_if_due(
        &self,
        it: &Declaration,
        grace: Duration,
        known: &mut LastSeen,
        due: &watch::Sender<Due>,
    ) -> Result<(), Error> {
        let Precedence { stored, last_joined, schedule_due_in, outranked } =
            self.precedence(it).await?;
        due.send_replace(due_in(schedule_due_in));
        let mut held = known.held.clone();
        held.retain(|_, seen| seen.elapsed() < grace);
        held.extend(outranked.held.into_iter().map(|subject| (subject, Instant::now())));
        let freed = known.held.keys().any(|subject| !held.contains_key(subject));
        known.missing |= !stored;
        if known.missing || freed || last_joined != known.last_joined {
            self.verify().await?;
            let lately = Outranked { applied: false, held: held.keys().cloned().collect() };
            self.declare_except(it, &lately, known.missing).await?;
        }
        *known = LastSeen { missing: false, last_joined, held };
        Ok(())
    }

    /// Whether a declaration has been stored, and the tables have not been emptied since.
    pub async fn has_declaration(&self, declaration: &Declaration) -> Result<bool, Error> {
        Ok(self.precedence(declaration).await?.stored)
    }

    pub(super) async fn precedence(&self, declaration: &Declaration) -> Result<Precedence, Error> {
        let own = self.registration.as_ref().and_then(Registration::relay);
        let params = params![declaration.fingerprint() => INT8, own => INT8];
        self.read_one("select sendoff.later_declarations($1, $2)", params).await
    }
}

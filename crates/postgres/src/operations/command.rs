//! Handing selected messages to their lanes, whose owners make the change.

use std::ops::Range;

use serde::Serialize;
use tokio_postgres::types::Json;

use super::{Actor, PAGE, Selection, Verb};
use crate::{Database, Error};

/// How many pages may wait for their lanes. Only those are applied after an interruption.
const AHEAD: usize = 4;
/// A resolve has small pages, since one checkpoint may copy each payload to a next step.
const RESOLVE_PAGE: usize = 100;

/// A change to a [`Selection`], made a page at a time. Each page is a transaction, so dropping
/// this is safe: the pages that were handed over are applied, and the rest are left alone.
pub struct Operation {
    database: Database,
    selection: Selection,
    action: i64,
    /// The part of the selection that has not been handed over.
    rest: Range<usize>,
    erasure: Option<Erasure>,
}

/// How far an [`Operation`] has got. An erase counts a message once for each queue that has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Progress {
    /// The sum of the next four.
    pub selected: i64,
    /// It has been done to these.
    pub changed: i64,
    /// These were in flight, had moved on since they were selected, or were too late to replay. An erase
    /// skips only those that were already erased, or whose outcome has become unknown.
    pub skipped: i64,
    /// These are with their lanes, and will be applied whatever becomes of the operation.
    pub queued: i64,
    /// These have not been handed over.
    pub untouched: i64,
    /// What else an erase found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub erasure: Option<Erasure>,
    /// The queues that have something to apply, and no running relay that serves them.
    #[serde(skip)]
    pub unserved: Vec<String>,
    /// The relays that hold the lanes which have something to apply.
    #[serde(skip)]
    pub relays: Vec<String>,
    /// Some of it is for new lanes, which start once the old ones have sent what they were given.
    #[serde(skip)]
    pub awaits_new_lanes: bool,
}

/// What an erase found beyond the messages that it was asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Erasure {
    /// How many more messages were selected because they are copies or originals of those.
    pub copies: usize,
    /// How many were in flight, and may still reach their receivers.
    pub in_flight: i64,
    /// An archive may still have some of the content.
    pub archived: bool,
}

impl Erasure {
    /// A sentence for each thing that the operator should know.
    pub fn notes(&self) -> Vec<String> {
        let Self { copies, in_flight, archived } = *self;
        let archive = "An archive may still have this content. Remove it from the files there.";
        let notes = [
            (copies > 0).then(|| format!("Copies and originals that were included: {copies}.")),
            (in_flight > 0).then(|| format!("In flight, so may still arrive: {in_flight}.")),
            archived.then(|| archive.into()),
        ];
        notes.into_iter().flatten().collect()
    }
}

impl Progress {
    /// Whether nothing more will happen.
    pub fn is_done(&self) -> bool {
        self.queued + self.untouched == 0
    }

    /// Describes whom the operation is waiting for.
    pub fn waiting_for(&self) -> String {
        match &self.relays[..] {
            [] if self.awaits_new_lanes => {
                "the queue's new lanes, which start once it is not paused and the old \
                ones have finished; meanwhile nothing that is queued to be dropped is sent"
                    .into()
            }
            [] => "a relay to take the queue".into(),
            names => format!("the relay that holds the queue ({})", names.join(", ")),
        }
    }
}

#[doc(hidden)]
impl Database {
    /// Records an operation in the audit log. [`Operation::step`] carries it out.
    pub async fn begin(&self, selection: Selection, actor: &Actor) -> Result<Operation, Error> {
        let Selection { queue, selector, verb, at, .. } = &selection;
        if selection.count() == 0 && *verb != Verb::Purge {
            return Err(Error::NothingSelected);
        }
        verb.check_reason(actor)?;
        let queue = queue.as_ref().map(|(_, name)| name.as_str());
        let mut details = serde_json::json!(selector);
        // A cause can quote a payload, and an erase does not reach the audit log, so it is not
        // stored.
        if let Some(cause) = details.pointer_mut("/filter/cause").filter(|it| !it.is_null()) {
            *cause = "one cause".into();
        }
        let erases = *verb == Verb::Erase;
        if let Some(error) =
            details.pointer_mut("/filter/error").filter(|it| erases && !it.is_null())
        {
            *error = "erased".into();
        }
        let params = params![
            Json(actor) => JSONB, verb.name() => TEXT, queue => TEXT, details => JSONB, at.0 => INT8,
        ];
        let sql = "select sendoff.record_action($1, $2, $3, $4, $5)";
        let action = self.pool.query_one(sql, params).await?.get(0);
        let erasure = erases.then(|| Erasure { copies: selection.copies, ..Erasure::default() });
        let rest = 0..selection.count();
        Ok(Operation { database: self.clone(), selection, action, rest, erasure })
    }
}

impl Operation {
    /// Hands over the next page if the lanes are keeping up. Call it until the progress is done.
    pub async fn step(&mut self) -> Result<Progress, Error> {
        let progress = self.progress().await?;
        if progress.queued >= (AHEAD * self.page_size()) as i64 || self.rest.is_empty() {
            return Ok(progress);
        }
        self.submit_page().await?;
        self.progress().await
    }

    /// Hands over all that is left, for whichever relay next has the lanes.
    pub async fn queue_the_rest(&mut self) -> Result<(), Error> {
        while !self.rest.is_empty() {
            self.submit_page().await?;
        }
        Ok(())
    }

    /// How far it has got.
    pub async fn progress(&self) -> Result<Progress, Error> {
        let sql = include_str!("../../sql/operations/progress.sql");
        let row = self.database.pool.query_one(sql, params![self.action => INT8]).await?;
        let (handed, changed, queued): (i64, i64, i64) = (row.get(0), row.get(1), row.get(2));
        let (untouched, left_out) = (self.rest.len() as i64, self.selection.left_out as i64);
        Ok(Progress {
            selected: handed + left_out + untouched,
            changed,
            skipped: handed + left_out - changed - queued,
            queued,
            untouched,
            erasure: self.erasure,
            unserved: row.get(3),
            relays: row.get(4),
            awaits_new_lanes: row.get(5),
        })
    }

    fn page_size(&self) -> usize {
        if matches!(self.selection.verb, Verb::Resolve(_)) { RESOLVE_PAGE } else { PAGE }
    }

    async fn submit_page(&mut self) -> Result<(), Error> {
        let Selection { queue, verb, sequences, positions, .. } = &self.selection;
        let (Range { start, end }, size) =
            (self.rest.clone(), self.rest.len().min(self.page_size()));
        // Drops go from the end, since dropping the front of a key queue would let the rest be
        // sent.
        let (page, rest) = if verb.drops() {
            (end - size..end, start..end - size)
        } else {
            (start..start + size, start + size..end)
        };
        let (sql, items) = match verb {
            Verb::Erase => ("select * from sendoff.erase($1, $4)", positions),
            Verb::Discard if queue.is_none() => {
                ("select sendoff.discard_unrouted($1, $4)", positions)
            }
            Verb::ReplayAsNew { .. } => ("select sendoff.replay_as_new($1, $2, $4)", sequences),
            _ => ("select sendoff.command_page($1, $2, $3, $4)", sequences),
        };
        let command = if *verb == Verb::Purge { Verb::Discard } else { *verb };
        let params = params![
            self.action => INT8, queue.as_ref().map(|(id, _)| *id) => INT4, command.name() => TEXT,
            &items[page] => INT8_ARRAY,
        ];
        let row = self.database.pool.query_one(sql, params).await?;
        if let Some(erasure) = &mut self.erasure {
            erasure.in_flight += row.get::<_, i64>("in_flight");
            erasure.archived |= row.get::<_, bool>("archived");
        }
        self.rest = rest;
        Ok(())
    }
}

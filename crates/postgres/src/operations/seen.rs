//! What an operator saw before asking for a change, and keeping the change to that.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sendoff_core::{State, store::Action};

use super::{Listed, Moment, PAGE, Selection, Selector, Verb, select::Located};
use crate::{Database, Error};

/// How many messages a [`Preview`] describes.
const PREVIEWED: usize = 50;
/// How long a filter's [`Preview`] can be confirmed.
const PREVIEW_LIFE: Duration = Duration::from_hours(24);

/// What the operator saw of the messages that a request selects.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Seen {
    /// The [version](super::DeliveryState::version) of each message, by its id. If one has another
    /// version now, none is changed.
    pub versions: BTreeMap<String, String>,
    /// Names a [`Preview`]. A filter then takes only the messages that it counted, and skips those
    /// that have had an outcome since.
    pub as_of: Option<Moment>,
}

/// What a request would change.
#[derive(Clone, Debug)]
pub struct Preview {
    /// How many messages.
    pub count: usize,
    /// When counting began, for [`Seen::as_of`].
    pub as_of: Moment,
    /// The first of them. An erase has a line for each queue.
    pub first: Vec<Listed>,
    /// The other queues that would send the copies of a replay as new.
    pub other_queues: BTreeSet<String>,
}

impl Verb {
    /// Whether this may be done to a message that was seen at one version, and is at another now.
    /// One that is still on its way can be dropped, or a message that retries often never could be.
    fn allows(self, seen: &str, now: &str) -> bool {
        let is_on_its_way = |version: &str| {
            let state = version.split_once('.').and_then(|(state, _)| state.parse().ok());
            state.is_some_and(|state: State| state < State::Unknown)
        };
        seen == now || self.drops() && is_on_its_way(seen) && is_on_its_way(now)
    }

    pub(super) fn drops(self) -> bool {
        matches!(self.action(), Action::Discard | Action::Cancel | Action::Erase)
    }
}

#[doc(hidden)]
impl Database {
    /// The id and present state of each message that has changed too much for `verb` since it was
    /// seen. A replay needs the version of a delivered message, since it may have been seen dead.
    pub async fn outdated(
        &self,
        queue: Option<&str>,
        verb: Verb,
        ids: &[String],
        seen: &Seen,
    ) -> Result<Vec<(String, State)>, Error> {
        // A version is a message's in one queue.
        let Some(queue) = self.id_if_named(queue).await? else {
            return if seen.versions.is_empty() { Ok(Vec::new()) } else { Err(Error::QueueNeeded) };
        };
        let outdated = |Located { id, state, version, .. }: &Located| {
            let is_outdated = match seen.versions.get(id) {
                Some(seen) => !verb.allows(seen, version.as_ref()?),
                None => verb.action() == Action::Replay && *state == Some(State::Delivered),
            };
            is_outdated.then_some((id.clone(), (*state)?))
        };
        let located = self.locate(Some(queue), ids, verb).await?;
        // The version that was seen can be that of any of the message's endpoints.
        let all_outdated =
            |same: &[Located]| same.iter().map(outdated).collect::<Option<Vec<_>>>()?.pop();
        Ok(located.chunk_by(|a, b| a.id == b.id).filter_map(all_outdated).collect())
    }

    /// Describes a selection, and remembers which messages a filter took.
    pub async fn preview(&self, selection: Selection) -> Result<Preview, Error> {
        let count = selection.count();
        let Selection { queue, verb, at, sequences, positions, other_queues, selector, .. } =
            selection;
        if matches!(selector, Selector::Filter(_)) {
            let sql = "with expired as (delete from sendoff.dry_runs where at < $1 - $2)
                insert into sendoff.dry_runs values ($1, $3)";
            let life = PREVIEW_LIFE.as_micros() as i64;
            self.pool
                .query(sql, params![at.0 => INT8, life => INT8, positions => INT8_ARRAY])
                .await?;
        }
        let queue = queue.map(|(id, _)| id).filter(|_| verb != Verb::Erase);
        // A webhooks queue has a message once for each endpoint, and only some of those may be selected.
        let mut shown = positions[..count.min(PREVIEWED)].to_vec();
        shown.dedup();
        let params = params![queue => INT4, shown => INT8_ARRAY];
        let mut first: Vec<Listed> =
            self.read(include_str!("../../sql/operations/preview.sql"), params).await?;
        if queue.is_some() {
            first.retain(|it| sequences[..count.min(PREVIEWED)].contains(&it.rank()));
        }
        Ok(Preview { count, as_of: at, first, other_queues })
    }

    /// Keeps a filter's selection to the messages that were counted at `as_of`, and are as they were.
    pub(super) async fn keep_to_counted(
        &self,
        selection: &mut Selection,
        as_of: Moment,
    ) -> Result<(), Error> {
        let sql = "select positions from sendoff.dry_runs where at = $1";
        let row = self.pool.query(sql, params![as_of.0 => INT8]).await?.pop();
        let mut counted: Vec<i64> = row.ok_or(Error::NoDryRun)?.get(0);
        counted.sort_unstable();
        selection.retain(|_, position| counted.binary_search(&position).is_ok());

        let Some((queue, _)) = selection.queue else { return Ok(()) };
        let mut changed = BTreeSet::new();
        for sequences in selection.sequences.chunks(PAGE) {
            let drops = selection.verb.drops();
            let params =
                params![queue => INT4, sequences => INT8_ARRAY, as_of.0 => INT8, drops => BOOL];
            let sql = "select sendoff.changed_since($1, $2, $3, $4)";
            changed.extend(self.pool.query_one(sql, params).await?.get::<_, Vec<i64>>(0));
        }
        selection.retain(|sequence, _| sequence.is_some_and(|it| !changed.contains(&it)));
        selection.left_out = changed.len();
        Ok(())
    }
}

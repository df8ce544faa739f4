//! When the window is full, searches the unread batches for a message that deserves a place in it.
//!
//! Making room costs writes, so it is made only if the search finds one.

use super::refills::Refills;
use crate::{
    lane::backlog::Backlog,
    store::{Batch, Entry, Sequence},
};

/// What a search is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Search {
    /// A message that could start, while slow keys fill the window.
    Key,
    /// A message of a flow that has none in the window, while another floods it.
    Flow,
}

#[derive(Debug)]
pub(super) struct LookAhead {
    pub(super) search: Search,
    /// Where the next fetch should search from, while a search is under way.
    pub(super) from: Option<Sequence>,
    /// No message before this is wanted, as long as the window has no fewer keys or flows than `present`.
    searched_to: Sequence,
    present: usize,
    /// There are no batches after those searched.
    reached_end: bool,
}

impl LookAhead {
    pub(super) fn new(search: Search) -> Self {
        Self { search, from: None, searched_to: 0, present: 0, reached_end: false }
    }

    pub(super) fn start(&mut self, Backlog { window, ledger, .. }: &Backlog) {
        let present = match self.search {
            Search::Key => window.key_queues().len(),
            Search::Flow => window.flows.len(),
        };
        if present < self.present {
            *self = Self::new(self.search);
        }
        (self.searched_to, self.present) = (self.searched_to.max(ledger.read_to), present);
        self.from = (!self.reached_end).then_some(self.searched_to);
    }

    pub(super) fn handle_batch(&mut self) {
        self.reached_end = false;
    }

    /// Returns the first message in the batches that the search is for.
    pub(super) fn handle_fetched(
        &mut self,
        Backlog { window, ledger, .. }: &Backlog,
        refills: &Refills,
        batches: &[Batch],
        more: bool,
    ) -> Option<Sequence> {
        let waits = |key| window.key_queue(key).is_some() || ledger.held.contains(key);
        let is_wanted = |entry: &Entry| match self.search {
            _ if refills.has_spilled(entry.flow) => false,
            Search::Key => !entry.key.is_some_and(waits),
            Search::Flow => {
                entry.sequence >= ledger.read_to
                    && window.flows.get(entry.flow).is_none_or(|load| load.counts.fresh == 0)
            }
        };
        if let Some(found) =
            batches.iter().flat_map(|batch| &batch.entries).find(|it| is_wanted(it))
        {
            self.from = None;
            return Some(found.sequence);
        }
        if let Some(last) = batches.last().and_then(|batch| batch.entries.last()) {
            self.searched_to = last.sequence + 1;
        }
        self.reached_end = batches.is_empty();
        self.from = more.then_some(self.searched_to);
        None
    }
}

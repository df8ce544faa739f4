//! The first page: what needs attention, the charts, and the queues that matter most.

use std::cmp::Reverse;

use sendoff_postgres::operations::{
    Attention, BlockedKey, DisabledReason, EndpointState, Overview, QueueStatus, StalledQueue,
};

use super::{prelude::*, queues::Table};
use crate::{
    Problem,
    console::chart::{Charts, Current},
};

const QUEUES: usize = 10;
/// How many rows of each "needs attention" list are shown.
const PREVIEW_ROWS: usize = 3;
/// How many of the worst queue's blocked keys are fetched as candidates for those rows.
const CANDIDATE_KEYS: u16 = 10;

#[derive(Template)]
#[template(path = "overview.html")]
struct OverviewPage<'a> {
    overview: &'a Overview,
    attention: Attention,
    charts: Charts,
    table: Table<'a>,
    is_operator: bool,
}

impl OverviewPage<'_> {
    fn first<'a, T>(&self, items: &'a [T]) -> &'a [T] {
        &items[..items.len().min(PREVIEW_ROWS)]
    }

    fn has_more<T>(&self, items: &[T]) -> bool {
        items.len() > PREVIEW_ROWS
    }

    /// The queues that have slowdowns, those whose attempts fail first.
    fn slowed(&self) -> Vec<&QueueStatus> {
        let statuses = self.overview.queues.iter().map(|queue| &queue.status);
        let mut slowed: Vec<_> = statuses.filter(|status| !status.slowdowns.is_empty()).collect();
        slowed.sort_by_key(|status| !status.slowdowns.is_failing());
        slowed.truncate(PREVIEW_ROWS);
        slowed
    }

    /// The stalled queues, other than those that have a notice of their outage.
    fn stalled(&self) -> Vec<&StalledQueue> {
        let Attention { stalled, outages, .. } = &self.attention;
        stalled.iter().filter(|it| outages.iter().all(|outage| outage.queue != it.queue)).collect()
    }

    fn paused(&self) -> Vec<&str> {
        let statuses = self.overview.queues.iter().map(|queue| &queue.status);
        statuses.filter(|status| status.paused).map(|status| status.name.as_str()).collect()
    }
}

pub(in crate::console) async fn show(request: PageRequest) -> Answer {
    let (database, span) = (request.database(), request.params.parse("span")?.unwrap_or_default());
    let (overview, mut attention, history) =
        tokio::try_join!(database.overview(), database.attention(), database.history(None, span))?;
    worst_first(&request, &overview, &mut attention.blocked.items).await?;
    let waits = overview.queues.iter().filter_map(|queue| queue.oldest_wait_seconds);
    let current = Current {
        depth: overview.queues.iter().map(|queue| queue.depth).sum(),
        oldest_wait_seconds: waits.reduce(f64::max),
        recent: &overview.recent,
        rate_limit: None,
    };
    let page = OverviewPage {
        charts: Charts::new(&history, &current, &request.params),
        table: Table::new(&request, &overview.queues, QUEUES).await?,
        is_operator: request.is_operator(),
        overview: &overview,
        attention,
    };
    Page::live(if page.attention.is_empty() { "Overview" } else { "Needs attention" }, &page)
}

/// Sorts keys that need an operator before those that will free themselves after a retry or timer.
async fn worst_first(
    request: &PageRequest,
    overview: &Overview,
    keys: &mut Vec<BlockedKey>,
) -> Result<(), Problem> {
    let frees = |key: &BlockedKey| matches!(&key.holder.location, Location::Queued(it) if it.state.is_waiting());
    let statuses = overview.queues.iter().map(|queue| &queue.status);
    let stuck = statuses.filter(|it| it.counts[State::Dead] + it.counts[State::Unknown] > 0);
    if let Some(worst) = stuck.max_by_key(|it| it.counts[State::Blocked])
        && worst.counts[State::Blocked] > 0
        && keys.iter().all(|key| key.queue != worst.name)
    {
        keys.extend(
            request.database().blocked_keys(Some(&worst.name), None, CANDIDATE_KEYS).await?.items,
        );
    }
    keys.sort_by_key(|key| (frees(key), Reverse(key.waiting)));
    Ok(())
}

//! One queue: its counts, what is stuck in it, its charts and its settings.

use axum::http::StatusCode;
use sendoff::{OnDead, OnUnknown, Ordering};
use sendoff_postgres::operations::{BlockedKey, DeadGroup, Paged, QueueOverview, QueueSettings};

use super::{prelude::*, queues::limit};
use crate::{
    Problem,
    console::chart::{Charts, Current},
};

const PREVIEW_ROWS: u16 = 5;

#[derive(Template)]
#[template(path = "queue.html")]
struct Queue<'a> {
    queue: &'a QueueOverview,
    settings: QueueSettings,
    dead: Paged<DeadGroup>,
    blocked: Paged<BlockedKey>,
    charts: Charts,
    has_endpoints: bool,
    is_operator: bool,
}

impl Queue<'_> {
    fn counts(&self) -> impl Iterator<Item = (State, i64)> {
        let counts = State::ALL.into_iter().zip(self.queue.status.counts.0);
        counts.filter(|&(state, count)| state <= State::Delivered || count > 0)
    }
}

pub(in crate::console) async fn show(request: PageRequest) -> Answer {
    let (database, name) = (request.database(), request.params.required("name")?);
    let span = request.params.parse("span")?.unwrap_or_default();
    let settings = database.queue(name).await?;
    let (overview, history, dead, blocked) = tokio::try_join!(
        database.overview(),
        database.history(Some(name), span),
        database.dead_groups(Some(name), None, PREVIEW_ROWS),
        database.blocked_keys(Some(name), None, PREVIEW_ROWS),
    )?;
    let queue = overview.queues.iter().find(|queue| queue.status.name == name);
    let queue = queue.ok_or(Problem::new(StatusCode::NOT_FOUND, "the queue has been deleted"))?;
    let current = Current {
        depth: queue.depth,
        oldest_wait_seconds: queue.oldest_wait_seconds,
        recent: &queue.recent,
        rate_limit: limit(queue),
    };
    let charts = Charts::new(&history, &current, &request.params);
    let has_endpoints = request.service.relay().webhooks().iter().any(|it| it.name() == name);
    Page::live(
        name,
        &Queue {
            queue,
            settings,
            dead,
            blocked,
            charts,
            has_endpoints,
            is_operator: request.is_operator(),
        },
    )
}

//! Metrics of the backlog, which come from the database and so are the same on every relay.

use std::{collections::BTreeMap, fmt};

use sendoff_core::family;
use sendoff_postgres::{
    Database, Error, HeldUp,
    operations::{
        EndpointCount, Horizon, Moment, Overview, QueueLimit, QueueOverview, ScheduleTrouble,
        UNDELIVERED,
    },
};
use tokio::time::Instant;

use super::writer::Writer;

#[derive(Debug)]
pub(super) struct Backlog {
    began: Instant,
    overview: Overview,
    held_up: Option<HeldUp>,
    schedules: ScheduleTrouble,
    endpoints: Vec<EndpointCount>,
    pub(super) horizon_seen: Option<HorizonSeen>,
}

/// The transaction id that holds back vacuum, and when a reading first found it to.
#[derive(Clone, Copy, Debug)]
pub(super) struct HorizonSeen {
    transaction_id: u32,
    first: Moment,
}

impl Backlog {
    pub(super) async fn read(
        database: &Database,
        seen: Option<HorizonSeen>,
        has_webhooks: bool,
    ) -> Result<Self, Error> {
        let began = Instant::now();
        let (overview, retention) = tokio::try_join!(database.overview(), database.retention())?;
        let schedules = database.schedule_trouble().await?;
        // This compares transaction ids, since one process may run many short transactions in a row.
        let horizon_seen = overview.horizon.as_ref().map(|&Horizon { transaction_id, .. }| {
            let earlier = seen.filter(|seen| seen.transaction_id == transaction_id);
            earlier.unwrap_or(HorizonSeen { transaction_id, first: overview.at })
        });
        let endpoints =
            if has_webhooks { database.troubled_endpoints().await? } else { Vec::new() };
        Ok(Self { began, overview, held_up: retention.held_up, schedules, endpoints, horizon_seen })
    }

    pub(super) fn write(&self, out: &mut Writer) -> fmt::Result {
        let Overview { at, unsorted, unrouted, relays, horizon, .. } = &self.overview;
        let age = self.began.elapsed().as_secs_f64();
        out.gauge("backlog_age_seconds", "How long ago the backlog was read.", age)?;
        out.gauge("relays", "Relays that are running.", *relays as f64)?;
        out.gauge(
            "unsorted_messages",
            "Not sorted into queues yet, up to 100,000.",
            *unsorted as f64,
        )?;
        out.gauge("unrouted_messages", "Messages that no queue takes.", *unrouted as f64)?;
        out.gauge(
            "retention_held_up",
            "What should be pruned is still there.",
            self.held_up.is_some(),
        )?;
        let failing = self.held_up.as_ref().is_some_and(|held| held.failing);
        out.gauge("retention_failing", "Retention needs someone to act.", failing)?;
        let ScheduleTrouble { paused, failing, lag_seconds } = self.schedules;
        out.gauge("schedules_paused", "Schedules that are paused.", paused)?;
        out.gauge("schedules_failing", "Schedules whose tick cannot be enqueued.", failing)?;
        out.gauge("schedule_lag_seconds", "The longest wait of a due schedule.", lag_seconds)?;
        // Most roles cannot see when another's transaction began.
        let began = horizon.as_ref().and_then(|horizon| horizon.since);
        let known = began.into_iter().chain(self.horizon_seen.map(|seen| seen.first));
        let age = known.map(|since| at.seconds_since(since)).fold(0.0, f64::max);
        out.gauge("horizon_age_seconds", "The age of what holds back vacuum, at least.", age)?;
        let endpoints = self.endpoints.iter().map(|EndpointCount { queue, state, count }| {
            ([("queue", &**queue), ("state", state.name())], *count as f64)
        });
        out.gauges("endpoints", "Endpoints that are failing or disabled.", endpoints)?;
        self.write_queues(out)
    }

    /// Queues of one family share a label. Callers can create any number of them, and labels must be
    /// few.
    fn write_queues(&self, out: &mut Writer) -> fmt::Result {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for queue in &self.overview.queues {
            let name = queue.status.name.as_str();
            groups.entry(family(name).unwrap_or(name)).or_default().push(queue);
        }
        let messages = groups.iter().flat_map(|(&name, queues)| {
            UNDELIVERED.iter().map(move |&state| {
                let count: i64 = queues.iter().map(|queue| queue.status.counts[state]).sum();
                ([("queue", name), ("state", state.name())], count as f64)
            })
        });
        out.gauges("messages", "Messages that are not settled.", messages)?;

        let each = || groups.iter().map(|(&name, queues)| ([("queue", name)], queues.iter()));
        let waits = each().map(|(labels, queues)| {
            let oldest = queues.filter_map(|queue| queue.status.oldest_pending_at).min();
            (labels, oldest.map_or(0.0, |oldest| self.overview.at.seconds_since(oldest)))
        });
        out.gauges("oldest_wait_seconds", "The longest wait of a pending or due message.", waits)?;
        let count = |is: fn(&QueueOverview) -> bool| {
            each().map(move |(labels, queues)| (labels, queues.filter(|it| is(it)).count() as f64))
        };
        out.gauges("queue_paused", "Queues that are paused.", count(|it| it.status.paused))?;
        let outages = count(|it| it.status.backoff.outage);
        out.gauges("queue_outage", "Queues whose receiver fails everything.", outages)?;
        let stalled = count(|it| it.status.stall.is_some());
        out.gauges("queue_stalled", "Queues whose messages are not getting through.", stalled)?;
        out.gauges("queue_unserved", "Queues that no relay delivers.", count(|it| !it.served))?;
        let told = count(|it| !it.status.backoff.outage && it.status.backoff.quiet_until.is_some());
        out.gauges("queue_retry_after", "Queues that wait out a Retry-After.", told)?;
        write_slowdowns(&groups, out)?;
        let limits = each().filter_map(|(labels, queues)| {
            Some((labels, queues.map(|queue| queue.rate_limit).sum::<Option<f64>>()?))
        });
        out.gauges("queue_rate_limit", "Attempts that may start each second.", limits)
    }
}

/// Only the series that are not zero are written, since most queues have none. No label names a tenant.
fn write_slowdowns(groups: &BTreeMap<&str, Vec<&QueueOverview>>, out: &mut Writer) -> fmt::Result {
    let (mut limited, mut tenants) = (BTreeMap::new(), BTreeMap::new());
    for (&name, queues) in groups {
        for slowdowns in queues.iter().map(|queue| &queue.status.slowdowns) {
            if let Some(limit) = slowdowns.waits_for.map(QueueLimit::name) {
                *limited.entry([("queue", name), ("limit", limit)]).or_insert(0.0) += 1.0;
            }
            let no_tenant = slowdowns.no_tenant.iter().map(|state| (state, &1));
            for (state, &count) in slowdowns.tenants.iter().chain(no_tenant) {
                *tenants.entry([("queue", name), ("state", state.name())]).or_insert(0.0) +=
                    count as f64;
            }
        }
    }
    out.gauges("queue_limited", "Queues whose messages wait for this limit.", limited)?;
    out.gauges("tenants_slowed", "Tenants that are slowed or paused.", tenants)
}

//! Metrics of this relay's own work.

use std::{fmt, sync::atomic::Ordering::Relaxed};

use sendoff_core::{Activity, Timing};

use super::{Relay, writer::Writer};

/// How many queues get their own histograms, which cost 44 series each. The rest share the label `*`.
const OWN_HISTOGRAMS: usize = 100;

pub(super) fn write(relay: &Relay, out: &mut Writer) -> fmt::Result {
    let version = [("version", env!("CARGO_PKG_VERSION"))];
    out.gauges("build_info", "The relay's version.", [(version, 1.0)])?;
    let health = relay.health_report();
    out.gauge("relay_leased", "The relay holds its lease.", health.leased)?;
    out.gauge("relay_stalled", "A call to the database is stuck.", !health.stalls.is_empty())?;
    let mut totals = relay.0.meter.read();
    out.counter("database_errors", "Calls to the database that failed.", totals.store_errors)?;
    out.counter("leases_lost", "Times that the relay started afresh.", totals.leases_lost)?;
    let (reloads, configuration) = (&relay.0.reloads, relay.configuration());
    let results = [("succeeded", &reloads.succeeded), ("failed", &reloads.failed)];
    let results = results.map(|(result, count)| ([("result", result)], count.load(Relaxed)));
    out.counters("reloads", "Times that the relay was asked to reload.", results)?;
    out.gauge("reload_failed", "The last reload failed.", reloads.registration.has_failed())?;

    // Every series starts at zero, or Prometheus would miss its first increase.
    let families = configuration.settings.families.iter().map(|(family, _)| family.as_str());
    let names = families.chain(configuration.queues.iter().map(|(queue, _)| queue.name.as_str()));
    let queues = names.map(|name| (name, totals.queues.remove(name).unwrap_or_default()));
    let queues: Vec<_> = queues.collect();

    let attempts = queues.iter().flat_map(|(queue, activity)| {
        let (delivered, failed) = (activity.count(Timing::Latency), activity.failures());
        let other = activity.count(Timing::Duration) - delivered - failed;
        let outcomes = [("delivered", delivered), ("failed", failed), ("other", other)];
        outcomes.map(|(outcome, count)| ([("queue", *queue), ("outcome", outcome)], count))
    });
    out.counters("attempts", "Attempts that have ended.", attempts)?;
    let retries = queues.iter().map(|(queue, activity)| ([("queue", *queue)], activity.retries()));
    out.counters("retries", "Attempts that were not their message's first.", retries)?;
    let expired = |queue| totals.expired.get(queue).copied().unwrap_or(0);
    let expired = queues.iter().map(|(queue, _)| ([("queue", *queue)], expired(*queue)));
    out.counters("expired", "Messages that expired before they were delivered.", expired)?;

    let (own, beyond) = queues.split_at(queues.len().min(OWN_HISTOGRAMS));
    let mut rest = None::<Activity>;
    beyond.iter().for_each(|(_, activity)| *rest.get_or_insert_default() += activity);
    let timed = own.iter().map(|(queue, activity)| (*queue, activity));
    let timed = timed.chain(rest.iter().map(|rest| ("*", rest)));
    let help = "How long each attempt took.";
    out.histograms("attempt_duration_seconds", help, Timing::Duration, 10..=26, timed.clone())?;
    let help = "From when a message was enqueued or due until it was delivered.";
    out.histograms("delivery_latency_seconds", help, Timing::Latency, 12..=32, timed)
}

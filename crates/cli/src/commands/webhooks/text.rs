//! Endpoints and deliveries as text.

use sendoff::{
    postgres::operations::{Attempt, EndpointStatus},
    webhooks::{
        CreatedEndpoint, DeliveryDetail, DisabledReason, TestResult, WebhookDelivery,
        WebhookEndpoint,
    },
};
use sendoff_core::KeptReply;

use crate::output::{cell, escaped, fields, rate, shorten, table, time};

pub(super) fn statuses(all: &[EndpointStatus]) -> String {
    let rows = all.iter().map(|EndpointStatus { queue, tenant, id, origin, health, .. }| {
        [
            queue.clone(),
            tenant.clone(),
            id.clone(),
            origin.clone(),
            health.state.name().into(),
            cell(health.disabled_reason.map(DisabledReason::name)),
            cell(health.failing_since.map(time)),
            cell(health.failing_since.and(health.last_error.as_ref())),
        ]
    });
    table(
        &["queue", "tenant", "id", "origin", "state", "because", "failing_since", "last_error"],
        rows,
    )
}

pub(super) fn with_secret(created: &CreatedEndpoint) -> String {
    endpoint(&created.endpoint, &created.secret)
}

pub(super) fn endpoint(it: &WebhookEndpoint, secret: &str) -> String {
    fields([
        ("id", it.id.clone()),
        ("url", it.url.clone()),
        ("secret", secret.into()),
        ("old secret signs until", cell(it.old_secret_expires_at.map(time))),
        ("topics", it.topics.join(", ")),
        ("description", it.description.clone()),
        ("headers", it.headers.join(", ")),
        ("rate", cell(it.limits.rate.map(rate))),
        ("burst", cell(it.limits.burst)),
        ("concurrency", cell(it.limits.concurrency)),
        ("state", it.health.state.name().into()),
        ("because", cell(it.health.disabled_reason.map(DisabledReason::name))),
        ("failing since", cell(it.health.failing_since.map(time))),
        ("last error", cell(it.health.last_error.as_ref())),
    ])
}

pub(super) fn deliveries(all: &[WebhookDelivery]) -> String {
    let rows = all.iter().map(|it| {
        let last = it.attempts.last();
        [
            it.id.clone(),
            it.message_id.clone(),
            it.topic.clone(),
            time(it.created_at),
            it.state.to_string(),
            cell(last.and_then(|it| it.status)),
            cell(last.and_then(|it| it.reason.as_deref()).map(shorten)),
        ]
    });
    table(&["delivery", "message", "topic", "created", "state", "status", "reason"], rows)
}

pub(super) fn detail(DeliveryDetail { delivery, request, .. }: &DeliveryDetail) -> String {
    let attempt = |it: &Attempt| {
        let took = cell(it.duration_ms.map(|ms| format!("{ms:.0} ms")));
        [
            time(it.ended_at),
            it.outcome.clone(),
            cell(it.status),
            took,
            cell(it.reason.as_ref()),
            reply(it.reply.as_ref()),
        ]
    };
    let mut parts = vec![deliveries(std::slice::from_ref(delivery))];
    if let Some(request) = request {
        let headers = request.headers.iter().map(|(name, value)| (&**name, value.clone()));
        parts.push(fields([("POST", request.url.clone())].into_iter().chain(headers)));
        parts.push(escaped(String::from_utf8_lossy(&request.body)));
        parts.push(table(
            &["ended", "outcome", "status", "took", "reason", "reply"],
            delivery.attempts.iter().map(attempt),
        ));
    }
    parts.join("\n\n")
}

pub(super) fn tested(result: &TestResult) -> String {
    let took = format!("{:.0} ms", result.duration_ms);
    fields([
        ("status", cell(result.status)),
        ("took", took),
        ("reply", reply(result.reply.as_ref())),
    ])
}

fn reply(kept: Option<&KeptReply>) -> String {
    cell(kept.map(|kept| shorten(&String::from_utf8_lossy(&kept.body))))
}

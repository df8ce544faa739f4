//! `sendoff tenants`

use miette::{IntoDiagnostic, Result};
use sendoff::postgres::operations::{TenantFilter, TenantSettings, TenantState, TenantStatus};

use crate::{
    arguments::Paging,
    globals::Globals,
    output::{cell, mark_set, rate, table, time},
};

const SETTINGS: [&str; 4] = ["rate", "burst", "concurrency", "weight"];

#[derive(clap::Args)]
pub(crate) struct Tenants {
    /// Only this queue.
    #[arg(long)]
    queue: Option<String>,
    /// Only this tenant.
    #[arg(long)]
    tenant: Option<String>,
    /// Only tenants in this state: outage, retry_after, timeouts, rate, concurrency, paused, active or idle.
    #[arg(long)]
    #[expect(clippy::doc_markdown, reason = "this is the help text")]
    state: Option<TenantState>,
    #[command(flatten)]
    paging: Paging,
}

impl Tenants {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (database, mut filter) = (globals.database().await?, TenantFilter::default());
        (filter.queue, filter.tenant, filter.state) = (self.queue, self.tenant, self.state);
        let page = database
            .tenants(&filter, self.paging.after, self.paging.limit)
            .await
            .into_diagnostic()?;
        globals.format.print_page(&page, page.next, |page| listing(&page.items))
    }
}

fn listing(tenants: &[TenantStatus]) -> String {
    if tenants.is_empty() {
        return "No tenant matches. Only those with undelivered messages or settings are listed."
            .into();
    }
    let counts = ["pending", "in_flight", "scheduled", "retrying", "blocked", "unknown", "dead"];
    let times = ["oldest_pending", "quiet_until"];
    let header = [&["queue", "tenant", "state"][..], &counts, &times, &SETTINGS].concat();
    let rows = tenants.iter().map(|it| {
        let name = it.settings.tenant.clone().unwrap_or("(no tenant)".into());
        let mut row = vec![it.settings.queue.clone(), name, it.state.to_string()];
        row.extend([it.pending, it.in_flight].map(|count| count.to_string()));
        // The rarer states have a column only when some tenant has a message in them.
        let rarer = [it.scheduled, it.retrying, it.blocked, it.unknown, it.dead];
        row.extend(rarer.map(|count| cell((count > 0).then_some(count))));
        row.extend([it.oldest_pending_at, it.quiet_until].map(|at| cell(at.map(time))));
        row.extend(setting_cells(&it.settings));
        row
    });
    table(&header, rows)
}

/// One tenant's settings, as a table.
pub(super) fn settings(tenant: &TenantSettings) -> String {
    let paused = if tenant.paused { "yes" } else { "no" };
    let names = [tenant.queue.clone(), cell(tenant.tenant.as_ref()), paused.into()];
    let header = [&["queue", "tenant", "paused"][..], &SETTINGS].concat();
    table(&header, [[&names[..], &setting_cells(tenant)].concat()])
}

fn setting_cells(tenant: &TenantSettings) -> [String; 4] {
    let own = tenant.overrides;
    [
        mark_set(cell(tenant.rate.map(rate)), own.rate.is_some()),
        mark_set(cell(tenant.rate.map(|_| tenant.burst)), own.burst.is_some()),
        mark_set(cell(tenant.concurrency), own.concurrency.is_some()),
        mark_set(tenant.weight.to_string(), own.weight.is_some()),
    ]
}

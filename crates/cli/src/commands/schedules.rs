//! `sendoff schedules`

use miette::{IntoDiagnostic, Result};
use sendoff::postgres::operations::{ScheduleFilter, ScheduleState, ScheduleStatus};
use serde_json::json;

use crate::{
    arguments::{ActorArgs, Paging},
    globals::Globals,
    output::{cell, escaped, table, time},
};

#[derive(clap::Subcommand)]
pub(crate) enum Schedules {
    /// Show each schedule with its last and next ticks.
    List(List),
    /// Stop a schedule. The ticks that pass while it is paused get no message.
    Pause(Named),
    /// Let a paused schedule go on from now.
    Resume(Named),
    /// Enqueue one message now, even if the schedule is paused. No tick moves.
    Run(Named),
    /// Delete a schedule. A relay that starts with it in its file creates it again.
    Delete(Named),
}

#[derive(clap::Args)]
pub(crate) struct Named {
    /// The schedule.
    name: String,
    #[command(flatten)]
    who: ActorArgs,
}

#[derive(clap::Args)]
pub(crate) struct List {
    /// Only schedules with this text in their name.
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only this tenant's schedules. An empty name takes those with no tenant.
    #[arg(long)]
    tenant: Option<String>,
    /// Only schedules in this state: active, paused or failing.
    #[arg(long)]
    state: Option<ScheduleState>,
    #[command(flatten)]
    paging: Paging,
}

impl Schedules {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (database, format) = (globals.database().await?, globals.format);
        let paused = matches!(self, Self::Pause(_));
        match self {
            Self::List(List { name, tenant, state, paging: Paging { limit, after } }) => {
                let mut filter = ScheduleFilter::default();
                (filter.name, filter.tenant, filter.state) = (name, tenant, state);
                let page = database.schedules(&filter, after, limit).await.into_diagnostic()?;
                format.print_page(&page, page.next, |page| listing(&page.items))
            }
            Self::Pause(Named { name, who }) | Self::Resume(Named { name, who }) => {
                database
                    .set_schedule_paused(&name, paused, &who.actor())
                    .await
                    .into_diagnostic()?;
                let schedule = database.schedule(&name).await.into_diagnostic()?;
                format.print(&schedule, |it| listing(std::slice::from_ref(it)))
            }
            Self::Run(Named { name, who }) => {
                let id = database.run_schedule(&name, &who.actor()).await.into_diagnostic()?;
                format.print(&json!({ "id": id }), |_| id.clone())
            }
            Self::Delete(Named { name, who }) => {
                database.delete_schedule(&name, &who.actor()).await.into_diagnostic()?;
                let text = format!("Deleted schedule {}.", escaped(&name));
                format.print(&json!({ "deleted": name }), |_| text)
            }
        }
    }
}

fn listing(schedules: &[ScheduleStatus]) -> String {
    if schedules.is_empty() {
        return "No schedule matches.".into();
    }
    let header =
        ["name", "state", "cron", "timezone", "topic", "tenant", "last_tick", "next_tick", "error"];
    let rows = schedules.iter().cloned().map(|it| {
        let [last, next] = [it.last_tick_at, it.next_tick_at].map(|at| cell(at.map(time)));
        let (state, tenant, error) = (it.state.to_string(), cell(it.tenant), cell(it.error));
        [it.name, state, it.cron, it.timezone, it.topic, tenant, last, next, error]
    });
    table(&header, rows)
}

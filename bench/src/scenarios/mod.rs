//! What is measured. To add a scenario, write a file here and list it in [`all`].

mod adapters;
mod api;
mod brokers;
mod bulk;
mod capture;
mod cloud_tasks;
mod console;
mod cost;
mod debounce;
mod drain;
mod due;
mod endurance;
mod expiry;
mod http;
mod inbox;
mod kept;
mod latency;
mod lookups;
mod memory;
mod pooled;
mod quiet_tenant;
mod recycle;
mod replay;
mod requests;
mod routing;
mod schedules;
mod stuck_key;
mod sustained;
mod tenant_drain;
mod tenant_rates;
mod tenant_shares;
mod tomorrow;
mod transactions;
mod trickle;
mod upgrade;
mod variants;
mod waiting_workers;
mod wal;
mod webhooks;
mod workers;

use anyhow::Result;
use async_trait::async_trait;
use serde::Serialize;

use self::{
    endurance::{Endurance, Obstacle},
    quiet_tenant::QuietTenant,
    tenant_drain::TenantDrain,
    variants::Variant,
};
use crate::{
    run::{Run, Workload},
    traffic::Pace,
};

pub(crate) fn all(minutes: usize, pace: Pace) -> Vec<Box<dyn Scenario>> {
    let trickles = trickle::ALL.map(|it| Box::new(it) as Box<dyn Scenario>);
    let others: Vec<Box<dyn Scenario>> = vec![
        Box::new(kept::Kept { spread: false }),
        Box::new(kept::Kept { spread: true }),
        Box::new(pooled::Pooled),
        Box::new(drain::UNORDERED),
        Box::new(drain::ORDERED),
        Box::new(drain::MANY_KEYS),
        Box::new(drain::ONE_KEY),
        Box::new(drain::SNAPSHOT),
        Box::new(http::Http),
        Box::new(http::Http2),
        Box::new(requests::Requests::Placeholders),
        Box::new(requests::Requests::KeptReplies),
        Box::new(requests::Requests::PassedReplies),
        Box::new(due::Due),
        Box::new(sustained::Sustained),
        Box::new(transactions::FEW),
        Box::new(transactions::MANY),
        Box::new(bulk::Bulk),
        Box::new(latency::Latency),
        Box::new(wal::Wal),
        Box::new(waiting_workers::WaitingWorkers),
        Box::new(cost::Cost),
        Box::new(Variant::Tiny),
        Box::new(Variant::Big),
        Box::new(Variant::Huge),
        Box::new(Variant::Scheduled),
        Box::new(Variant::Idempotent),
        Box::new(Variant::Failures),
        Box::new(Variant::FanOut),
        Box::new(Variant::IdleQueues),
        Box::new(Variant::SlowReceiver),
        Box::new(Variant::FarDatabase),
        Box::new(Variant::Traced),
        Box::new(Variant::SharedLimit),
        Box::new(inbox::Inbox),
        Box::new(api::Api),
        Box::new(cloud_tasks::Tasks),
        Box::new(adapters::ONE),
        Box::new(adapters::BULK),
        Box::new(brokers::NATS),
        Box::new(brokers::RABBITMQ),
        Box::new(brokers::REDIS),
        Box::new(stuck_key::FAILING),
        Box::new(stuck_key::SLOW),
        Box::new(QuietTenant::Healthy),
        Box::new(QuietTenant::Failing),
        Box::new(QuietTenant::Hanging),
        Box::new(QuietTenant::Limited),
        Box::new(tenant_shares::TenantShares),
        Box::new(tenant_rates::TenantRates),
        Box::new(TenantDrain::Handler),
        Box::new(TenantDrain::Http),
        Box::new(TenantDrain::Limits),
        Box::new(webhooks::Webhooks::Drain),
        Box::new(webhooks::Webhooks::Trouble),
        Box::new(webhooks::Webhooks::Create),
        Box::new(tomorrow::Tomorrow),
        Box::new(expiry::MassExpiry),
        Box::new(debounce::Debounce { clients: 1 }),
        Box::new(debounce::Debounce { clients: 8 }),
        Box::new(replay::Replay),
        Box::new(schedules::Schedules),
        Box::new(capture::Capture),
        Box::new(routing::CreateQueues),
        Box::new(routing::Adopt),
        Box::new(lookups::Lookups),
        Box::new(Endurance { obstacle: Obstacle::Snapshot, minutes, pace }),
        Box::new(Endurance { obstacle: Obstacle::Writer, minutes, pace }),
        Box::new(recycle::Recycle(pace)),
        Box::new(upgrade::Upgrade(pace)),
        Box::new(memory::Memory::Large),
        Box::new(memory::Memory::Deep),
        Box::new(console::Pages),
        Box::new(console::Watched),
    ];
    let workers = workers::ALL.map(|it| Box::new(it) as Box<dyn Scenario>);
    trickles.into_iter().chain(workers).chain(others).collect()
}

#[async_trait(?Send)]
pub(crate) trait Scenario {
    fn plan(&self) -> Plan;

    fn participants(&self) -> Participants {
        Participants::Sendoff
    }

    /// Whether it takes so long that it runs only when it is named, and then once.
    fn is_long(&self) -> bool {
        false
    }

    /// Makes one run, checks it, and returns a value for each of the plan's figures.
    async fn measure(&self, run: &Run) -> Result<Vec<f64>>;
}

/// Who takes part.
#[derive(Clone, Copy)]
pub(crate) enum Participants {
    Everyone,
    Sendoff,
    /// Sendoff, and the peers of these names.
    SendoffAnd(&'static [&'static str]),
    /// Sendoff, and again with a tenth of the messages, which shows how its cost grows.
    TwoSizes,
    /// As `TwoSizes`, beside a bare table.
    TwoSizesAndBare,
}

pub(crate) struct Plan {
    /// Chooses the scenario on the command line.
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    pub(crate) figures: &'static [Figure],
    /// Messages in a run, unless the contestant or the command line sets another number.
    pub(crate) messages: usize,
    pub(crate) workload: Workload,
}

/// One number that a scenario reports.
#[derive(Serialize)]
pub(crate) struct Figure {
    pub(crate) unit: &'static str,
    #[serde(skip)]
    pub(crate) decimals: usize,
}

impl Figure {
    pub(crate) const RATE: Self = Self { unit: "messages/s", decimals: 0 };
    pub(crate) const SECONDS: Self = Self { unit: "seconds", decimals: 2 };
}

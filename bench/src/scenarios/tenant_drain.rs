//! What it costs a drain that its messages have many tenants.

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Participants, Plan, Scenario};
use crate::{
    contestants::PG_BOSS,
    run::{Run, Target, Workload},
    served,
};

const TENANTS: Option<usize> = Some(100_000);
const PLAIN: Figure = Figure { unit: "no tenant /s", decimals: 0 };
const WITH_TENANTS: Figure = Figure { unit: "tenants /s", decimals: 0 };
const RATIO: Figure = Figure { unit: "ratio", decimals: 2 };

#[derive(Clone, Copy)]
pub(super) enum TenantDrain {
    /// To a handler, beside the same drain with no tenant.
    Handler,
    /// The same from a real `sendoff serve` to an HTTP receiver.
    Http,
    /// To a handler with a concurrency for each tenant, beside pg-boss.
    Limits,
}

#[async_trait(?Send)]
impl Scenario for TenantDrain {
    fn plan(&self) -> Plan {
        let (name, title, figures, messages): (_, _, &[_], _) = match self {
            Self::Handler => (
                "tenant-drain",
                "drain over 100,000 tenants",
                &[PLAIN, WITH_TENANTS, RATIO],
                1_000_000,
            ),
            Self::Http => (
                "tenant-drain-http",
                "drain over 100,000 tenants to an HTTP receiver",
                &[PLAIN, WITH_TENANTS, RATIO, Figure { unit: "peak MB", decimals: 1 }],
                500_000,
            ),
            Self::Limits => (
                "tenant-limits",
                "drain over 100,000 tenants, each with a concurrency of 2",
                &[Figure::RATE],
                1_000_000,
            ),
        };
        let tenant_concurrency = matches!(self, Self::Limits).then_some(2);
        let workload = Workload { tenants: TENANTS, tenant_concurrency, ..Workload::default() };
        Plan { name, title, figures, messages, workload }
    }

    fn participants(&self) -> Participants {
        match self {
            Self::Limits => Participants::SendoffAnd(&[PG_BOSS]),
            _ => Participants::Sendoff,
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (rate, peak) = self.drain(run).await?;
        if let Self::Limits = self {
            return Ok(vec![rate]);
        }
        let (plain, _) = self.drain(&run.again(Workload::default()).await?).await?;
        Ok([plain, rate, rate / plain].into_iter().chain(peak).collect())
    }
}

impl TenantDrain {
    /// Returns the rate, and the relay's peak memory if it has a process of its own.
    async fn drain(self, run: &Run<'_>) -> Result<(f64, Option<f64>)> {
        run.enqueue(run.batches(None)).await?;
        if let Self::Http = self {
            run.vacuum().await?;
            return served::drain(run).await.map(|(rate, peak)| (rate, Some(peak)));
        }
        Ok((run.drain(Target::Handler).await?, None))
    }
}

//! What an operator sees of the endpoints of webhooks queues.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Cursor, Moment, Paged, paging::max_count};
use crate::{Database, Error};

/// Whether an endpoint is getting its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum EndpointState {
    /// Its last attempt succeeded, or it has had none.
    Active,
    /// Its last attempt failed.
    Failing,
    /// It is sent nothing. What it misses can be recovered.
    Disabled,
}

impl EndpointState {
    /// The name used in SQL, JSON and on the command line.
    pub fn name(self) -> &'static str {
        ["active", "failing", "disabled"][self as usize]
    }
}

impl FromStr for EndpointState {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Active, Self::Failing, Self::Disabled].into_iter();
        all.find(|state| state.name() == name).ok_or("use active, failing or disabled")
    }
}

/// Why an endpoint is disabled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum DisabledReason {
    /// It answered 410.
    Gone,
    /// It did nothing but fail for too long.
    Failing,
    /// Someone asked for it.
    Manual,
}

impl DisabledReason {
    /// The name used in SQL, JSON and on the command line.
    pub fn name(self) -> &'static str {
        ["gone", "failing", "manual"][self as usize]
    }
}

/// How an endpoint's attempts have been going.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct EndpointHealth {
    /// Whether it is getting its messages.
    pub state: EndpointState,
    /// When the first of an unbroken run of failures ended.
    pub failing_since: Option<Moment>,
    /// When it last failed, to within ten seconds.
    pub failed_at: Option<Moment>,
    /// The status or the kind of that failure.
    pub last_error: Option<String>,
    /// When it was disabled.
    pub disabled_at: Option<Moment>,
    /// Why.
    pub disabled_reason: Option<DisabledReason>,
}

/// An endpoint without its secrets, as in the view `sendoff.endpoints`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct EndpointStatus {
    /// Its queue.
    pub queue: String,
    /// Whose it is.
    pub tenant: String,
    /// Its id.
    pub id: String,
    /// The scheme, host and port of its URL. The rest may be secret.
    pub origin: String,
    /// Its topic patterns.
    pub topics: Vec<String>,
    /// When it was created.
    pub created_at: Moment,
    /// How its attempts have been going.
    #[serde(flatten)]
    pub health: EndpointHealth,
}

/// How many of a queue's endpoints are in one state.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct EndpointCount {
    /// The queue.
    pub queue: String,
    /// Failing or disabled.
    pub state: EndpointState,
    /// How many.
    pub count: i64,
}

/// Which endpoints to list. The default is all, in every queue.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EndpointFilter {
    /// Only this queue.
    pub queue: Option<String>,
    /// Only this tenant.
    pub tenant: Option<String>,
    /// Only endpoints in this state.
    pub state: Option<EndpointState>,
}

impl Database {
    /// The endpoints of webhooks queues, oldest first.
    pub async fn endpoints(
        &self,
        EndpointFilter { queue, tenant, state }: &EndpointFilter,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<EndpointStatus>, Error> {
        let queue = self.id_if_named(queue.as_deref()).await?;
        let params = params![
            queue => INT4, *tenant => TEXT, state.map(EndpointState::name) => TEXT,
            from.unwrap_or_default().after => INT8, max_count(limit) => INT4,
        ];
        self.read_one(include_str!("../../sql/operations/endpoints.sql"), params).await
    }

    /// How many endpoints each queue has that are failing, and that are disabled. It leaves out
    /// counts of zero, and does not read the active ones.
    pub async fn troubled_endpoints(&self) -> Result<Vec<EndpointCount>, Error> {
        let sql = "select jsonb_build_object('queue', q.name, 'state', sendoff.endpoint_state(e), 'count', count(*))
            from sendoff.webhook_endpoints e join sendoff.subscriptions q on q.id = e.queue
            where sealed is not null and coalesce(disabled_at, failing_since) is not null
            group by q.name, sendoff.endpoint_state(e) order by q.name, sendoff.endpoint_state(e) desc";
        self.read(sql, &[]).await
    }
}

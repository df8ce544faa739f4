//! Who asks for a change and why, for a route that takes nothing else.

use axum::{
    RequestExt,
    extract::{FromRequest, Request},
};
use sendoff::{access::Caller, operate::Actor};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::{
    Problem,
    input::{Body, Empty, Query},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Why {
    /// Why, for the audit log.
    pub(super) reason: Option<String>,
}

/// The caller, with the reason in a body of [`Why`]. It refuses any query string.
pub(super) struct Audited(pub(super) Actor);

impl<S: Sync> FromRequest<S> for Audited {
    type Rejection = Problem;

    async fn from_request(mut request: Request, state: &S) -> Result<Self, Problem> {
        let caller: Caller = request.extensions_mut().remove().expect("every route has a caller");
        request.extract_parts::<Query<Empty>>().await?;
        let Body(Why { reason }) = Body::from_request(request, state).await?;
        Ok(Self(caller.actor(reason)))
    }
}

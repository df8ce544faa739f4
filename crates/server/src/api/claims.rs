//! The calls of workers that pull, and of receivers that answer later. `docs/workers.md` is the guide.

use std::time::Duration;

use axum::{Extension, Json, body, extract::State, http::StatusCode};
use sendoff::{
    Delivery, Envelope, Outcome, Reply,
    access::Caller,
    pull::{NotServed, Token},
    store::AttemptEnd,
};
use sendoff_core::{JSON, text::parse_duration};
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::Answer;
use crate::{
    Problem, Service,
    input::{Body, Empty, Path, Query, json, parsed, receive_large},
};

/// The most claims in one call.
const MAX_CLAIMS: usize = 10_000;
pub(super) const MAX_WAIT: Duration = Duration::from_mins(1);
/// A claim takes a few commits, so a shorter wait could miss a message that is ready.
const MIN_WAIT: Duration = Duration::from_millis(250);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ClaimRequest {
    /// The most messages to take. The default is 1.
    #[schema(minimum = 1, maximum = 10000)]
    max: Option<usize>,
    /// How long to wait for a message, up to a minute. By default it takes only what is ready.
    #[schema(example = "1s")]
    wait: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Claims {
    /// Never two of one ordering key.
    claims: Vec<Claim>,
    /// The seconds that each lasts, unless it is extended.
    timeout: f64,
}

#[derive(Serialize, ToSchema)]
struct Claim {
    #[schema(value_type = String)]
    token: TokenText,
    /// The message's sequence, which rises in each key's order.
    sequence: i64,
    /// 1 only if no worker can have had the message before.
    attempt: u64,
    /// The seconds until the message expires, if it does. After that, release it and do not start it.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_in: Option<f64>,
    /// The canonical JSON.
    #[schema(value_type = Object)]
    message: Envelope,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ExtendRequest {
    #[schema(max_items = 10000)]
    tokens: Vec<String>,
    /// How long from now they last at the least. The default is the queue's timeout.
    #[serde(rename = "for")]
    #[schema(example = "1m")]
    time: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Extended {
    /// The claims that are still held, in any order. Stop work on the others.
    #[schema(value_type = Vec<String>)]
    held: Vec<TokenText>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SettleRequest {
    #[schema(max_items = 10000)]
    claims: Vec<Settlement>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Settlement {
    token: String,
    outcome: OutcomeName,
    /// Why, for operators. Its first 1,000 characters are kept.
    reason: Option<String>,
    /// How long a snooze lasts, or the least wait before a retry.
    #[schema(example = "30s")]
    after: Option<String>,
    /// Any JSON, of up to 1 MiB. It is kept with the attempt, and can be passed to the next step.
    #[schema(value_type = Option<serde_json::Value>)]
    reply: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum OutcomeName {
    Delivered,
    Retry,
    Snooze,
    Discard,
    Dead,
    Release,
    Unknown,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Settled {
    /// The claims whose outcomes are now durable, in any order. The others were not held.
    #[schema(value_type = Vec<String>)]
    recorded: Vec<TokenText>,
}

struct TokenText(Token);

/// Wait for messages, and claim them.
#[utoipa::path(post, path = "/queues/{queue}/claim", operation_id = "claim", request_body = ClaimRequest,
    params(("queue" = String, Path)),
    responses((status = OK, description = "The claims, which are none if the wait ended", body = Claims)))]
pub(super) async fn claim(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    Path(queue): Path<String>,
    Query(Empty {}): Query<Empty>,
    Body(ClaimRequest { max, wait }): Body<ClaimRequest>,
) -> Answer<Claims> {
    caller.require_queue(&queue).map_err(|why| Problem::from(why).about("queue"))?;
    let (most, wait) =
        (max.unwrap_or(1), parsed("wait", wait, parse_duration)?.unwrap_or_default());
    if !(1..=MAX_CLAIMS).contains(&most) {
        return Err(Problem::invalid("max", format!("max is from 1 to {MAX_CLAIMS}")));
    } else if wait > MAX_WAIT {
        return Err(Problem::invalid("wait", format!("wait is at most {MAX_WAIT:?}")));
    }
    let workers = service.relay().workers();
    let lasts = workers.timeout(&queue)?;
    let claimed =
        timeout(wait.max(MIN_WAIT), workers.claim(&queue, most)).await.unwrap_or_default();
    let lasts = claimed.first().map_or(lasts, |delivery| delivery.timeout);
    let expires_in = workers.expires_in(&queue);
    let claim = |delivery: Delivery| Claim {
        token: TokenText(delivery.claim.expect("it was offered")),
        sequence: delivery.sequence,
        attempt: delivery.attempt(),
        expires_in: expires_in(&delivery.envelope).map(|left| left.as_secs_f64()),
        message: delivery.envelope,
    };
    Ok(Json(Claims {
        claims: claimed.into_iter().map(claim).collect(),
        timeout: lasts.as_secs_f64(),
    }))
}

/// Keep claims from running out.
#[utoipa::path(post, path = "/claims/extend", operation_id = "extend_claims", request_body = ExtendRequest,
    responses((status = OK, description = "Which are still held", body = Extended)))]
pub(super) async fn extend(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    Query(Empty {}): Query<Empty>,
    body: body::Body,
) -> Answer<Extended> {
    let (ExtendRequest { tokens, time }, _memory) = read(body).await?;
    check_count("tokens", tokens.len())?;
    let time = parsed("for", time, parse_duration)?;
    let tokens: Vec<_> = tokens.iter().filter_map(|token| token.parse().ok()).collect();
    let held = service.relay().workers().extend(caller.queues(), &tokens, time).await?;
    Ok(Json(Extended { held: held.into_iter().map(TokenText).collect() }))
}

/// Say how claims have ended.
#[utoipa::path(post, path = "/claims/settle", operation_id = "settle_claims", request_body = SettleRequest,
    responses((status = OK, description = "Which were recorded", body = Settled)))]
pub(super) async fn settle(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    Query(Empty {}): Query<Empty>,
    body: body::Body,
) -> Answer<Settled> {
    let (SettleRequest { claims }, _memory) = read(body).await?;
    check_count("claims", claims.len())?;
    let mut ends = Vec::with_capacity(claims.len());
    for (index, claim) in claims.into_iter().enumerate() {
        // A token that cannot be one of ours is refused like any that is not held, and the others still count.
        let token = claim.token.parse().ok();
        let end = claim.into_end().map_err(|problem| problem.within(format!("claims[{index}]")))?;
        ends.extend(token.map(|token| (token, end)));
    }
    let recorded = service.relay().workers().settle(caller.queues(), &ends).await?;
    Ok(Json(Settled { recorded: recorded.into_iter().map(TokenText).collect() }))
}

impl Settlement {
    fn into_end(self) -> Result<AttemptEnd, Problem> {
        let Self { outcome, reason, after, reply, .. } = self;
        let why = |default: &str| reason.unwrap_or_else(|| format!("the worker {default}"));
        let outcome = match (outcome, parsed("after", after, parse_duration)?) {
            (OutcomeName::Snooze, Some(wait)) => Outcome::Snoozed(wait),
            (OutcomeName::Snooze, None) => {
                return Err(Problem::invalid("after", "a snooze needs `after`, like \"30s\""));
            }
            (OutcomeName::Retry, Some(wait)) => Outcome::Deferred(why("asked for a retry"), wait),
            (OutcomeName::Retry, None) => Outcome::Failed(why("asked for a retry")),
            (_, Some(_)) => {
                return Err(Problem::invalid("after", "only a retry or a snooze has `after`"));
            }
            (OutcomeName::Delivered, None) => Outcome::Delivered,
            (OutcomeName::Discard, None) => Outcome::Discarded(why("discarded it")),
            (OutcomeName::Dead, None) => Outcome::Rejected(why("gave up on it")),
            (OutcomeName::Unknown, None) => Outcome::Unknown(why("does not know the outcome")),
            (OutcomeName::Release, None) => return Ok(AttemptEnd::Released),
        };
        let Some(reply) = reply.map(|json| Box::<str>::from(json).into_string()) else {
            return Ok(outcome.into());
        };
        if reply.len() > Reply::MAX_BODY {
            let why = format!("the reply is over the limit of {} bytes", Reply::MAX_BODY);
            return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, why).about("reply"));
        }
        Ok(AttemptEnd::Sent(outcome, Reply::default().with_body(reply, Some(JSON))))
    }
}

impl Serialize for TokenText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl From<NotServed> for Problem {
    fn from(error: NotServed) -> Self {
        match error {
            NotServed::NotPulled(_) => Self::new(StatusCode::NOT_FOUND, error).about("queue"),
            _ => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
        }
    }
}

/// Reads a request, with its share of the memory for bodies.
async fn read<T: DeserializeOwned>(body: body::Body) -> Result<(T, impl Sized), Problem> {
    let (bytes, memory) = receive_large(body).await?;
    Ok((json(&bytes)?, memory))
}

fn check_count(field: &str, count: usize) -> Result<(), Problem> {
    match count {
        ..=MAX_CLAIMS => Ok(()),
        _ => Err(Problem::invalid(field, format!("a call has at most {MAX_CLAIMS} {field}"))),
    }
}

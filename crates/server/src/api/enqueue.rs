//! Enqueueing, for producers whose data is not in PostgreSQL.

use axum::{
    Extension, Json,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode},
};
use sendoff::{Debounce, EnqueueError, IfDuplicate, NewMessage, access::Caller, postgres::Error};
use sendoff_core::text::parse_duration;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use utoipa::{IntoParams, ToSchema};

use super::{Answer, MessageJson};
use crate::{
    Problem, Service,
    input::{Query, json, receive_large},
};

/// This keeps a batch small enough to be one SQL statement.
const MAX_BATCH: usize = 1000;
const KEY_HEADER: &str = "Idempotency-Key";

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct Options {
    /// What a known idempotency key does. By default the same payload is ignored, and another refused.
    #[param(inline)]
    if_duplicate: Option<Duplicate>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Duplicate {
    Ignore,
    Error,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Batch {
    /// In order.
    #[schema(min_items = 1, max_items = 1000)]
    messages: Vec<MessageJson>,
}

/// Counts a [`Batch`]'s messages without allocating them, so that too many can be refused cheaply.
#[derive(Deserialize)]
struct Count {
    messages: Vec<IgnoredAny>,
}

/// What became of a message.
#[derive(Serialize, ToSchema)]
pub(super) struct Enqueued {
    /// Its id or, for a duplicate, that of the first message with its idempotency key.
    id: String,
    /// Nothing was added.
    duplicate: bool,
}

#[derive(Serialize, ToSchema)]
pub(super) struct EnqueuedBatch {
    /// In the order of the request.
    messages: Vec<Enqueued>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"key": "product-7", "wait": "5s", "message": {"topic": "reindex", "payload": {"product": 7}}}))]
pub(super) struct DebounceCall {
    /// Calls with the same key, topic and tenant are one burst. It is also the default ordering key.
    key: String,
    /// The message is due this long after the last call, like `5s`.
    wait: String,
    /// Or this long after the first call, if that is sooner.
    max_wait: Option<String>,
    /// It may not have an id, an idempotency key or times.
    message: MessageJson,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Debounced {
    /// The id of the message that has the call's payload.
    id: String,
}

/// Enqueue a message. It has committed when the reply comes.
#[utoipa::path(post, path = "/enqueue", operation_id = "enqueue", request_body = MessageJson,
    params(("Idempotency-Key" = Option<String>, Header, nullable = false,
        description = "The message's `idempotency_key`."), Options),
    responses((status = CREATED, description = "It was added", body = Enqueued),
        (status = OK, description = "Its idempotency key was known", body = Enqueued)))]
pub(super) async fn one(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    Query(options): Query<Options>,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Enqueued>), Problem> {
    let (key, (body, _memory)) = (idempotency_key(&headers)?, receive_large(body).await?);
    let mut message = options.prepare(json(&body)?, &headers, &caller)?;
    if let Some(key) = key
        && *message.idempotency_key.get_or_insert_with(|| key.into()) != key
    {
        return Err(Problem::invalid(KEY_HEADER, "it differs from the body's idempotency_key"));
    }
    let enqueued = enqueue(&service, vec![message]).await?.remove(0);
    Ok((if enqueued.duplicate { StatusCode::OK } else { StatusCode::CREATED }, Json(enqueued)))
}

/// Enqueue messages in order, all of them or none.
#[utoipa::path(post, path = "/enqueue/batch", operation_id = "enqueue_batch", request_body = Batch,
    params(("Idempotency-Key" = Option<String>, Header, nullable = false,
        description = "A message with no `idempotency_key` gets this, `/` and its place from 0."), Options),
    responses((status = OK, description = "They have committed", body = EnqueuedBatch)))]
pub(super) async fn batch(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    Query(options): Query<Options>,
    headers: HeaderMap,
    body: Body,
) -> Answer<EnqueuedBatch> {
    let (key, (body, _memory)) = (idempotency_key(&headers)?, receive_large(body).await?);
    if !(1..=MAX_BATCH).contains(&json::<Count>(&body)?.messages.len()) {
        return Err(Problem::invalid("messages", format!("a batch has 1 to {MAX_BATCH} messages")));
    }
    let Batch { messages } = json(&body)?;
    let at = |index, problem: Problem| problem.within(format!("messages[{index}]"));
    let prepare = |(index, given)| {
        let mut message =
            options.prepare(given, &headers, &caller).map_err(|problem| at(index, problem))?;
        let derived = key.map(|key| format!("{key}/{index}"));
        message.idempotency_key = message.idempotency_key.or(derived);
        Ok(message)
    };
    let batch = messages.into_iter().enumerate().map(prepare).collect::<Result<_, Problem>>()?;
    let messages = enqueue(&service, batch).await.map_err(|error| match error {
        Error::Enqueue(EnqueueError::Refused { index, refusal }) => {
            at(index.unwrap_or(0), refusal.into())
        }
        error => error.into(),
    })?;
    Ok(Json(EnqueuedBatch { messages }))
}

/// Add a call to a burst, which gives one message with the last call's payload.
#[utoipa::path(post, path = "/debounce", operation_id = "debounce", request_body = DebounceCall,
    responses((status = OK, description = "It has committed", body = Debounced)))]
pub(super) async fn debounce(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Answer<Debounced> {
    let (body, _memory) = receive_large(body).await?;
    let DebounceCall { key, wait, max_wait, message } = json(&body)?;
    let duration = |field, text: &str| {
        parse_duration(text).map_err(|error| Problem::invalid(field, format!("{field} {error}")))
    };
    let mut debounce = Debounce::new(key, duration("wait", &wait)?);
    debounce.max_wait = max_wait.map(|text| duration("max_wait", &text)).transpose()?;
    let message = Options { if_duplicate: None }.prepare(message, &headers, &caller)?;
    Ok(Json(Debounced { id: service.producing().debounce(message, debounce).await? }))
}

impl Options {
    fn prepare(
        &self,
        given: MessageJson,
        headers: &HeaderMap,
        caller: &Caller,
    ) -> Result<NewMessage, Problem> {
        let mut message = given.into_message()?;
        caller.require_topic(&message.topic).map_err(|why| Problem::from(why).about("topic"))?;
        // Otherwise its keys could collide with those of a topic that it may not use, and hide that one's messages.
        let scope = message.idempotency_scope.as_deref().filter(|scope| !scope.is_empty());
        let in_scope = scope.map_or(Ok(()), |scope| caller.require_topic(scope));
        in_scope.map_err(|why| Problem::from(why).about("idempotency_scope"))?;
        message.idempotency_key.take_if(|key| key.is_empty());
        message.if_duplicate = self.if_duplicate.map(|choice| match choice {
            Duplicate::Ignore => IfDuplicate::Ignore,
            Duplicate::Error => IfDuplicate::Error,
        });
        // Copy the request's trace context, so that the delivery joins the caller's trace.
        let trace = headers.get("traceparent").and_then(|value| value.to_str().ok());
        if let Some(trace) = trace.filter(|trace| trace.len() < 256) {
            message.metadata.entry("traceparent".into()).or_insert_with(|| trace.into());
        }
        Ok(message)
    }
}

async fn enqueue(service: &Service, messages: Vec<NewMessage>) -> Result<Vec<Enqueued>, Error> {
    let enqueued = service.producing().enqueue(messages).await?.into_iter();
    Ok(enqueued.map(|it| Enqueued { id: it.id, duplicate: it.duplicate }).collect())
}

/// The `Idempotency-Key` header, without the quotes that the IETF's draft puts round it.
fn idempotency_key(headers: &HeaderMap) -> Result<Option<&str>, Problem> {
    let mut values = headers.get_all(KEY_HEADER).iter();
    let Some(value) = values.next() else { return Ok(None) };
    let text = str::from_utf8(value.as_bytes()).unwrap_or_default();
    match text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(text) {
        key if !key.is_empty() && values.next().is_none() => Ok(Some(key)),
        _ => Err(Problem::invalid(KEY_HEADER, "give it once, in UTF-8, and not empty")),
    }
}

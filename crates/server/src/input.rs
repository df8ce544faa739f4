//! Extractors for requests. They report bad input as a [`Problem`] that names the field.

use std::{fmt::Display, time::Duration};

use axum::{
    body::{Bytes, HttpBody},
    extract::{self, FromRequest, FromRequestParts, RawPathParams, Request},
    http::{StatusCode, request::Parts},
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use crate::Problem;

/// The most bytes in a [`Body`].
const MAX_BODY: usize = 1 << 20;
/// The same for a batch, which must be small enough to be one SQL statement.
const MAX_LARGE_BODY: usize = 4 << 20;
/// How long a body may take to arrive.
const BODY_TIMEOUT: Duration = Duration::from_secs(15);

/// Bounds the memory that large bodies take in this process, with one permit for each byte.
static BODY_MEMORY: Semaphore = Semaphore::const_new(64 << 20);

/// The parameters in the path.
pub(crate) struct Path<T>(pub(crate) T);

/// The query string.
pub(crate) struct Query<T>(pub(crate) T);

/// A JSON object in the body. An empty body is read as `{}`.
pub(crate) struct Body<T>(pub(crate) T);

/// A query or body that must be empty, so that a misplaced `dry_run` is refused and not ignored.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Empty {}

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let raw = RawPathParams::from_request_parts(parts, state).await;
        let raw = raw.map_err(|error| Problem::invalid("path", error.body_text()))?;
        raw.iter().try_for_each(|(field, text)| refuse_nul(field, text))?;
        let path = extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|error| Problem::invalid("path", error.body_text()))
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        pairs.into_iter().try_for_each(|(field, text)| refuse_nul(&field, &text))?;
        let query = serde_path_to_error::deserialize(serde_urlencoded::Deserializer::new(pairs));
        query.map(Self).map_err(|error| locate(&error))
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let bytes = receive(request.into_body(), MAX_BODY).await?;
        let read = json(&bytes)?;
        refuse_nul_within("", &json(&bytes)?).map(|()| Self(read))
    }
}

/// Reads a body of up to `most` bytes. One whose declared length is greater is refused unread.
pub(crate) async fn receive(body: axum::body::Body, most: usize) -> Result<Bytes, Problem> {
    let too_large = || {
        let why = format!("the body is over the limit of {most} bytes");
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, why).about("body")
    };
    if body.size_hint().lower() > most as u64 {
        return Err(too_large());
    }
    match timeout(BODY_TIMEOUT, Limited::new(body, most).collect()).await {
        Ok(Ok(whole)) => Ok(whole.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(_)) => Err(Problem::invalid("body", "the body was cut short")),
        Err(_) => {
            let why = format!("the body did not arrive within {BODY_TIMEOUT:?}");
            Err(Problem::new(StatusCode::REQUEST_TIMEOUT, why).about("body"))
        }
    }
}

/// Waits until there is memory for a body that may be large, and reads it. Keep the permit while its
/// content is in use.
pub(crate) async fn receive_large(
    body: axum::body::Body,
) -> Result<(Bytes, SemaphorePermit<'static>), Problem> {
    let bytes = body.size_hint().upper().unwrap_or(u64::MAX).min(MAX_LARGE_BODY as u64);
    let memory = BODY_MEMORY.acquire_many(bytes as u32).await.expect("it is never closed");
    Ok((receive(body, MAX_LARGE_BODY).await?, memory))
}

/// Reads a JSON object.
pub(crate) fn json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    let bytes = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes) {
        blank if blank.trim_ascii().is_empty() => b"{}",
        bytes if bytes.trim_ascii().starts_with(b"{") => bytes,
        // Serde would also read an array as the fields in order.
        _ => return Err(Problem::invalid("body", "the body is not a JSON object")),
    };
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let read = serde_path_to_error::deserialize(&mut reader).map_err(|error| locate(&error))?;
    reader.end().map(|()| read).map_err(|error| Problem::invalid("body", error))
}

/// Parses a field, if it was given.
pub(crate) fn parsed<T, E: Display>(
    field: &str,
    text: Option<String>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, Problem> {
    text.as_deref()
        .map(parse)
        .transpose()
        .map_err(|e| Problem::invalid(field, format!("{field}: {e}")))
}

fn locate(error: &serde_path_to_error::Error<impl Display>) -> Problem {
    let (path, cause) = (error.path().to_string(), error.inner().to_string());
    // For a missing or duplicate field, serde's path ends at the object, so take the name from the
    // error.
    let named = ["missing field `", "duplicate field `"].iter().find_map(|s| cause.strip_prefix(s));
    let named = named.and_then(|rest| rest.split('`').next());
    let field = match (path.trim_matches(['.', '?']), named) {
        ("", named) => named.unwrap_or("body").into(),
        (path, None) => path.into(),
        (path, Some(named)) => format!("{path}.{named}"),
    };
    Problem::invalid(&field, format!("{field}: {cause}"))
}

fn refuse_nul(field: &str, text: &str) -> Result<(), Problem> {
    if text.contains('\0') {
        let why = format!("{field} has a NUL character, which PostgreSQL cannot store in text");
        return Err(Problem::invalid(field, why));
    }
    Ok(())
}

fn refuse_nul_within(path: &str, value: &Value) -> Result<(), Problem> {
    match value {
        Value::String(text) => refuse_nul(path.trim_start_matches('.'), text),
        Value::Array(items) => (items.iter().enumerate())
            .try_for_each(|(index, item)| refuse_nul_within(&format!("{path}[{index}]"), item)),
        Value::Object(fields) => fields
            .iter()
            .try_for_each(|(key, item)| refuse_nul_within(&format!("{path}.{key}"), item)),
        _ => Ok(()),
    }
}

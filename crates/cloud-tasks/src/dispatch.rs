//! Sends each task as its own request.

use std::{collections::BTreeMap, pin::Pin, sync::Arc, time::Duration};

use sendoff::{
    Delivery, Destination, Outcome, Reply, async_trait, destinations::http::HeaderName,
    postgres::Error,
};
use sendoff_core::send_each;
use sendoff_destinations::http::{HeaderMap, HeaderValue, Method, Request, Sender};
use sendoff_postgres::operations::{Moment, TaskAttempts, Tasks};
use tonic::Code;

use crate::{
    names,
    request::{self, RequestPolicy},
    wire::messages::METHODS,
};

/// Header prefixes that a task cannot set, since workers trust them to come from the service.
const RESERVED_PREFIXES: [&str; 3] = ["x-cloudtasks-", "x-google-", "x-appengine-"];
/// The timeout for reading a retry's earlier attempts, which may need a new connection.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the retry is postponed if that read fails.
const POSTPONEMENT: Duration = Duration::from_secs(1);

pub(crate) struct Dispatcher {
    pub(crate) sender: Arc<Sender>,
    pub(crate) tasks: Tasks,
    pub(crate) policy: RequestPolicy,
}

#[async_trait]
impl Destination for Dispatcher {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        self.send_with_replies(batch, &mut Vec::new()).await
    }

    fn send_with_replies<'a>(
        &'a self,
        batch: &'a [Delivery],
        replies: &'a mut Vec<Reply>,
    ) -> Pin<Box<dyn Future<Output = Vec<Outcome>> + Send + 'a>> {
        send_each(batch, replies, move |delivery| async move {
            let sent = match self.request(delivery).await {
                Ok(request) => self.sender.send(request).await,
                Err(outcome) => return (outcome, Reply::default()),
            };
            (sent.outcome, sent.status.map_or_else(Reply::default, |it| Reply::http(it.as_u16())))
        })
    }

    fn connects_for_each_attempt(&self) -> bool {
        true
    }
}

impl Dispatcher {
    /// Builds a task's request. The policy is checked again here, since tasks made in SQL skip the
    /// API and the configuration may have changed.
    async fn request(&self, delivery: &Delivery) -> Result<Request, Outcome> {
        let remedy = "this is not a task; make one with the API or with sendoff.create_task";
        let malformed = || Outcome::Rejected(remedy.into());
        let (task, timeout) = request::stored(&delivery.envelope.metadata).ok_or_else(malformed)?;
        let (url, bearer) = self.policy.check(&task).map_err(|refusal| match refusal.code {
            Code::InvalidArgument => Outcome::Rejected(refusal.message),
            // This is retried, since in a rolling deploy the next relay's configuration may allow it.
            _ => Outcome::Failed(refusal.message),
        })?;
        let method =
            METHODS[task.http_method as usize].parse::<Method>().map_err(|_| malformed())?;
        let earlier = self.earlier(delivery).await?;
        let headers = headers(&task.headers, delivery, &earlier).ok_or_else(malformed)?;
        let body = delivery.envelope.payload.clone();
        Ok(Request { headers, body, bearer, timeout, ..Request::new(method, url) })
    }

    /// Reads a retry's earlier attempts. Workers rely on the headers made from them, so the retry
    /// is postponed if they cannot be read.
    async fn earlier(&self, delivery: &Delivery) -> Result<TaskAttempts, Outcome> {
        if retry_count(delivery) == 0 {
            return Ok(TaskAttempts::default());
        }
        let lookup = self.tasks.attempts(&delivery.queue, delivery.sequence);
        let found = Box::pin(tokio::time::timeout(LOOKUP_TIMEOUT, lookup)).await;
        found.unwrap_or(Err(Error::Timeout(LOOKUP_TIMEOUT))).map_err(|error| {
            Outcome::Postponed(format!("cannot read its earlier attempts: {error}"), POSTPONEMENT)
        })
    }
}

/// This is at least 1 if an earlier send may have arrived, since workers check for repeats only then.
fn retry_count(delivery: &Delivery) -> u32 {
    delivery.envelope.attempts.max(delivery.in_doubt.into())
}

fn headers(
    own: &BTreeMap<String, String>,
    delivery @ Delivery { envelope, queue, .. }: &Delivery,
    earlier: &TaskAttempts,
) -> Option<HeaderMap> {
    let mut headers = HeaderMap::try_with_capacity(own.len() + 16).ok()?;
    for (name, value) in own {
        let name = HeaderName::try_from(name).ok()?;
        if !RESERVED_PREFIXES.iter().any(|prefix| name.as_str().starts_with(prefix)) {
            headers.append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?);
        }
    }
    if let Some(span) = &delivery.traceparent {
        headers.entry("traceparent").or_insert(span.try_into().ok()?);
    }
    let id = request::task_id(&envelope.id, envelope.idempotency_key.is_some(), &envelope.metadata);
    let Moment(eta) = earlier.due_at.unwrap_or(envelope.available_at.into());
    let eta = format!("{}.{:06}", eta / 1_000_000, eta.rem_euclid(1_000_000));
    let mut set = |name, value| _ = headers.insert(HeaderName::from_static(name), value);
    set("user-agent", HeaderValue::from_static("Google-Cloud-Tasks"));
    set("x-cloudtasks-queuename", names::id(queue).try_into().ok()?);
    set("x-cloudtasks-taskname", id.try_into().ok()?);
    set("x-cloudtasks-taskretrycount", retry_count(delivery).into());
    // A replay resets the attempt count but not the history, so cap the one by the other.
    set("x-cloudtasks-taskexecutioncount", earlier.executions.min(envelope.attempts).into());
    set("x-cloudtasks-tasketa", eta.try_into().ok()?);
    if let Some(last) = &earlier.last {
        // Google reports a deadline that passed as a gateway's timeout.
        let timed_out = last.reason.as_ref().is_some_and(|it| it.starts_with(Sender::TIMED_OUT));
        if let Some(code) = last.status.or(timed_out.then_some(504)) {
            set("x-cloudtasks-taskpreviousresponse", code.into());
        }
        // Send a fixed phrase, because the stored reason can quote a reply.
        let reason = match last.status {
            Some(_) => "error response",
            None if last.unknown => "no response",
            None => "not sent",
        };
        set("x-cloudtasks-taskretryreason", HeaderValue::from_static(reason));
    }
    Some(headers)
}

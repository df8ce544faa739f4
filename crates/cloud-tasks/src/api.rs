//! Authenticates each call, and routes it to its method.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    http::header::AUTHORIZATION,
    response::{IntoResponse, Response},
};
use sendoff::access::{Caller, Denied, Role, Tokens};
use sendoff_postgres::operations::Tasks;
use tokio::time::timeout;
use tonic::Code;

use crate::{
    refusal::{Refusal, Result, invalid, unsupported},
    request::RequestPolicy,
    wire::{self, Call, messages::Named},
};

/// This is less than the timeout of Google's clients. A call that outlasted theirs could create a
/// task after the caller had retried, or had been told that the task did not exist.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct Api {
    pub(crate) tasks: Tasks,
    pub(crate) policy: RequestPolicy,
    pub(crate) tokens: Tokens,
}

impl Api {
    pub(crate) async fn serve(State(api): State<Arc<Self>>, request: Request) -> Response {
        let is_grpc = request.uri().path().starts_with(wire::SERVICE);
        // The call runs on its own task, so that a client that disconnects does not leave a purge
        // half done.
        let answer = tokio::spawn(async move { api.call(request).await }).await;
        match answer.unwrap_or_else(|_| Err(Refusal::new(Code::Internal, "the call panicked"))) {
            Ok(response) => response,
            Err(refusal) if is_grpc => tonic::Status::from(refusal).into_http(),
            Err(refusal) => refusal.into_response(),
        }
    }

    async fn call(&self, request: Request) -> Result<Response> {
        let (head, body) = request.into_parts();
        let given = head.headers.get(AUTHORIZATION).map(|value| value.as_bytes());
        let caller = match self.tokens.bearer(given) {
            Ok(caller) => caller,
            Err(denied) => {
                _ = timeout(CALL_TIMEOUT, wire::receive(body, 0)).await;
                let remedy =
                    "send the header Authorization: Bearer, with the server's SENDOFF_TOKEN";
                return Err(match denied {
                    Denied::Unknown => Refusal::new(Code::Unauthenticated, remedy),
                    Denied::Throttled(_) => {
                        Refusal::new(Code::ResourceExhausted, denied.to_string())
                    }
                });
            }
        };
        let late = |why| move |_| Refusal::new(Code::Unavailable, why);
        let read = timeout(CALL_TIMEOUT, Call::read(head, body)).await;
        let (method, call) = read.map_err(late("the request took too long to arrive"))??;
        let is_bulk = matches!(&*method, "PurgeQueue" | "DeleteQueue");
        let limit = if is_bulk { Duration::MAX } else { CALL_TIMEOUT };
        let answer = timeout(limit, self.answer(&caller, &method, call)).await;
        answer.map_err(late("the call did not finish in time, and may have taken effect"))?
    }

    async fn answer(&self, caller: &Caller, method: &str, call: Call) -> Result<Response> {
        // Reading a task needs an operator, since even its basic view shows its headers.
        let allowed = caller.require(match method {
            "ListQueues" | "GetQueue" => Role::Read,
            "CreateTask" => Role::Enqueue,
            _ => Role::Operator,
        });
        let allowed = allowed.and_then(|()| caller.require_unconfined());
        allowed.map_err(|why| Refusal::new(Code::PermissionDenied, why.to_string()))?;
        let actor = || caller.actor(Some("through the Cloud Tasks API".into()));
        match method {
            "ListQueues" => call.answer(|asked| self.list_queues(asked)).await,
            "GetQueue" => call.answer(|Named { name }| self.get_queue(name)).await,
            "CreateQueue" => call.answer(|asked| self.create_queue(asked, actor())).await,
            "UpdateQueue" => call.answer(|asked| self.update_queue(asked, actor())).await,
            "DeleteQueue" => call.answer(|asked| self.delete_queue(asked, actor())).await,
            "PurgeQueue" => call.answer(|asked| self.purge_queue(asked, actor())).await,
            "PauseQueue" => call.answer(|asked| self.set_paused(asked, true, actor())).await,
            "ResumeQueue" => call.answer(|asked| self.set_paused(asked, false, actor())).await,
            "ListTasks" => call.answer(|asked| self.list_tasks(asked)).await,
            "GetTask" => call.answer(|asked| self.get_task(asked)).await,
            "CreateTask" => call.answer(|asked| self.create_task(asked)).await,
            "DeleteTask" => call.answer(|asked| self.delete_task(asked)).await,
            "RunTask" => call.answer(|asked| self.run_task(asked)).await,
            _ => Err(unsupported(format!("the method {method:.100} is not supported"))),
        }
    }
}

/// The requested page size, capped at `most`. Zero means `most`.
pub(crate) fn page_size(asked: i32, most: u16) -> Result<u16> {
    match asked {
        ..0 => Err(invalid("page_size cannot be negative")),
        0 => Ok(most),
        _ => Ok(u16::try_from(asked).unwrap_or(most).min(most)),
    }
}

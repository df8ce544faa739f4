//! One message: its attempts in each queue, related messages and, on request, its payload.

use base64::prelude::{BASE64_STANDARD, Engine};
use sendoff::{
    access::Role,
    jiff::Timestamp,
    operate::Verb,
    postgres::operations::{Attempt, DeliveryState, Message, Routing},
};

use super::prelude::*;
use crate::console::{
    actions::{ACTIONS, Action, actions},
    format::Body,
};

/// The timeline shows this many of the latest attempts, and collapses the rest.
const RECENT_ATTEMPTS: usize = 6;

#[derive(Template)]
#[template(path = "message.html")]
struct MessagePage<'a> {
    message: Message,
    /// The payload, if it was asked for and is UTF-8.
    text: Option<String>,
    params: &'a Params,
    is_operator: bool,
}

impl MessagePage<'_> {
    /// The buttons for one queue. Erase is left out: it affects every queue, so it is beside the
    /// payload.
    fn actions(&self, delivery: &DeliveryState) -> Vec<&'static Action> {
        let mut actions = match delivery.awaits_recovery {
            _ if !self.is_operator => Vec::new(),
            true => ACTIONS.iter().filter(|action| action.verb == Verb::Discard).collect(),
            false => actions(&[delivery.state]),
        };
        actions.retain(|action| match action.verb {
            Verb::Erase => false,
            Verb::Run if delivery.state == State::Blocked => {
                delivery.due_at.is_some_and(|due| due > Timestamp::now().into())
            }
            Verb::Replay | Verb::ReplayAsNew { .. } => !self.message.pruned,
            _ => true,
        });
        actions
    }

    fn fold<'a>(&self, history: &'a [Attempt]) -> (&'a [Attempt], &'a [Attempt]) {
        history.split_at(history.len().saturating_sub(RECENT_ATTEMPTS))
    }
}

pub(in crate::console) async fn show(request: PageRequest) -> Answer {
    let (id, with_content) =
        (request.params.required("id")?, request.params.get("payload").is_some());
    if with_content {
        request.caller.require(Role::Operator)?;
    }
    let message = request.database().message(id, with_content).await?;
    let bytes = message.payload.as_ref().and_then(|it| BASE64_STANDARD.decode(it).ok());
    let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
    Page::live(
        id,
        &MessagePage { message, text, params: &request.params, is_operator: request.is_operator() },
    )
}

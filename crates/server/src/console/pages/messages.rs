//! The messages that pass a filter, to act on singly or in bulk.

use axum::response::{IntoResponse, Response};
use sendoff_postgres::operations::{self, Filter, Routing, Total};

use super::prelude::*;
use crate::{
    Problem,
    console::{
        actions::{Action, actions},
        filter::{FILTERS, means_any},
        page::Failure,
    },
};

/// The most queues that the field Queue suggests.
const SUGGESTED_QUEUES: usize = 500;

#[derive(Template)]
#[template(path = "messages.html")]
struct Messages<'a> {
    page: operations::Page,
    total: Total,
    filter: Filter,
    /// What is wrong with the filter. The page then has its form, and no list.
    mistake: Option<Problem>,
    queues: &'a [String],
    /// The request's parameters without the paging cursor.
    chosen: Params,
    params: &'a Params,
    is_operator: bool,
}

impl Messages<'_> {
    /// The values of `state` that have a tab, after "undelivered".
    fn tabs(&self) -> Vec<&'static str> {
        let queued = State::ALL.into_iter().map(State::name);
        let unqueued = ["unsorted", "unrouted"].into_iter();
        let unqueued = unqueued.filter(|_| self.params.get("queue").is_none());
        queued.chain(unqueued).chain(["any"]).collect()
    }

    fn states(&self) -> &[State] {
        self.filter.listed_states()
    }

    /// The buttons for the ticked messages. There are none unless the list is of one queue.
    fn actions(&self) -> Vec<&'static Action> {
        let acts = self.is_operator && self.params.get("queue").is_some();
        if acts && !self.page.messages.is_empty() { actions(self.states()) } else { Vec::new() }
    }

    /// Names the list whatever its page, so that the browser keeps its ticks apart from another's.
    fn list_name(&self) -> String {
        let given = ["queue"].into_iter().chain(FILTERS).flat_map(|name| {
            self.params.all(name).filter(|value| !value.is_empty()).map(move |value| (name, value))
        });
        given.fold(Params::default(), |it, (name, value)| it.and(name, value)).to_string()
    }

    /// The form fields that apply an action to all matching messages. They name only states that
    /// the list shows, so the action never reaches a message that the operator did not see.
    fn apply_to_all(&self, action: &Action) -> String {
        let is_taken = |&state: &State| match self.filter.states.contains(&state) {
            true => action.verb.takes(state),
            false => self.states().contains(&state) && action.verb.states().contains(&state),
        };
        let states = State::ALL.into_iter().filter(is_taken);
        let rest = self.chosen.without("state").with("action", action.name).with("all", 1);
        states.fold(rest.to_string(), |form, state| format!("{form}&state={state}"))
    }
}

pub(in crate::console) async fn show(request: PageRequest) -> Result<Response, Failure> {
    let queues = request.database().queue_names().await?;
    let params = &with_queue_named(&request.params, &queues);
    let (filter, page, total, mistake) = match list(&request, params).await {
        Ok((filter, page, total)) => (filter, page, total, None),
        Err(problem) if problem.status.is_server_error() => return Err(problem.into()),
        Err(problem) => {
            (Filter::default(), operations::Page::default(), Total::default(), Some(problem))
        }
    };
    let status = mistake.as_ref().map(|problem| problem.status).unwrap_or_default();
    let (chosen, is_operator) = (params.without("after"), request.is_operator());
    let queues = &queues[..queues.len().min(SUGGESTED_QUEUES)];
    let page = Messages { page, total, filter, mistake, queues, chosen, params, is_operator };
    let show = if page.mistake.is_some() { Page::new } else { Page::live };
    Ok((status, show("Messages", &page)?).into_response())
}

async fn list(
    request: &PageRequest,
    params: &Params,
) -> Result<(Filter, operations::Page, Total), Problem> {
    let (database, queue) = (request.database(), params.get("queue"));
    let (filter, from) = (params.filter()?, params.parse("after")?);
    let page = database.list(queue, &filter, from, ROWS).await?;
    let total = match from.or(page.next) {
        None => Total { count: page.messages.len() as i64, more: false },
        Some(_) => database.total(queue, &filter).await?,
    };
    Ok((filter, page, total))
}

/// Puts a queue's exact name in place of what was typed, or no name in place of a word like "all".
fn with_queue_named(params: &Params, queues: &[String]) -> Params {
    let typed = params.text("queue").trim();
    let exact = queues.iter().find(|name| *name == typed);
    match exact.or_else(|| queues.iter().find(|name| name.eq_ignore_ascii_case(typed))) {
        Some(name) => params.with("queue", name),
        None if means_any(typed) => params.without("queue"),
        None => params.with("queue", typed),
    }
}

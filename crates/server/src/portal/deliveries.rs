//! One delivery, with its request and its replies.

use sendoff::{
    State,
    postgres::operations::Attempt,
    webhooks::{DeliveryDetail, WebhookDelivery, WebhookRequest},
};
use serde::de::IgnoredAny;

use super::prelude::*;

/// The most bytes of a payload that a page shows.
const MAX_BODY: usize = 256 << 10;
/// JSON is indented no deeper than this, so that the text grows no faster than the payload.
const MAX_INDENT: usize = 12;

/// A delivery in a customer's terms.
pub(super) trait Progress {
    /// A word for its state, and the class that colours it.
    fn status(&self) -> (&'static str, &'static str);
    fn can_retry(&self) -> bool;
    /// The requests that were made, newest first. The other entries can have an operator's words.
    fn requests(&self) -> Vec<&Attempt>;
}

impl Progress for WebhookDelivery {
    fn status(&self) -> (&'static str, &'static str) {
        match self.state {
            State::Delivered => ("Delivered", "good"),
            State::InFlight => ("Sending", "accent"),
            State::Pending | State::Scheduled | State::Blocked => ("Waiting", "calm"),
            State::Retrying => ("Retrying", "warn"),
            State::Unknown => ("Unconfirmed", "doubt"),
            State::Dead => ("Failed", "bad"),
            State::Expired => ("Expired", ""),
            _ if self.missed => ("Missed", "warn"),
            _ => ("Withdrawn", ""),
        }
    }

    fn can_retry(&self) -> bool {
        self.missed || matches!(self.state, State::Retrying | State::Delivered)
    }

    fn requests(&self) -> Vec<&Attempt> {
        let was_made = |it: &&Attempt| !matches!(&*it.outcome, "discarded" | "resolved");
        self.attempts.iter().rev().filter(was_made).collect()
    }
}

#[derive(Template)]
#[template(path = "portal/delivery.html")]
struct Delivery<'a> {
    visit: &'a Visit,
    endpoint: WebhookEndpoint,
    delivery: WebhookDelivery,
    request: Option<WebhookRequest>,
}

impl Delivery<'_> {
    /// The request's body, and a note on how it is shown.
    fn body(&self, request: &WebhookRequest) -> (String, &'static str) {
        let is_cut = request.body.len() > MAX_BODY;
        match request.body[..request.body.len().min(MAX_BODY)].shown(is_cut) {
            (text, true) if is_cut => (text, ", of which this is the start"),
            (text, false) if is_cut => (text, ", of which this is the start in base64"),
            (text, false) => (text, ", in base64"),
            (text, true) if serde_json::from_str::<IgnoredAny>(&text).is_ok() => {
                (indented(&text), ", indented here")
            }
            (text, true) => (text, ""),
        }
    }
}

pub(super) async fn show(visit: Visit) -> Answer {
    let (endpoint, id) = (visit.endpoint().await?, visit.params.required("delivery")?);
    let DeliveryDetail { delivery, request, .. } =
        visit.webhooks.delivery(&endpoint.id, id).await?;
    let is_settled = delivery.state == State::Delivered && visit.notice().is_none();
    let page = Delivery { visit: &visit, endpoint, delivery, request };
    if is_settled { Page::new("Delivery", &page) } else { Page::live("Delivery", &page) }
}

/// Changes only the white space of valid JSON. Parsing it would reorder keys and round numbers.
fn indented(json: &str) -> String {
    let (mut text, mut depth, mut last) = (String::new(), 0, ' ');
    let (mut in_string, mut is_escaped) = (false, false);
    for c in json.chars() {
        if in_string {
            (in_string, is_escaped) = (is_escaped || c != '"', !is_escaped && c == '\\');
        } else if c.is_whitespace() {
            continue;
        } else {
            let (opened, closes) = (matches!(last, '{' | '['), matches!(c, '}' | ']'));
            depth = depth + usize::from(opened) - usize::from(closes);
            if opened != closes || last == ',' {
                text.extend(["\n", &"  ".repeat(depth.min(MAX_INDENT))]);
            } else if last == ':' {
                text.push(' ');
            }
            (in_string, last) = (c == '"', c);
        }
        text.push(c);
    }
    text
}

#[test]
fn indenting_changes_nothing_but_white_space() {
    let json = r#"{"z":[1.10 ,{}],"a" :"x\\\", {y}:\\"}"#;
    let expected = "{\n  \"z\": [\n    1.10,\n    {}\n  ],\n  \"a\": \"x\\\\\\\", {y}:\\\\\"\n}";
    assert_eq!(indented(json), expected);
    let deep = "[".repeat(10_000) + &"]".repeat(10_000);
    assert!(indented(&deep).len() < deep.len() * 30);
}

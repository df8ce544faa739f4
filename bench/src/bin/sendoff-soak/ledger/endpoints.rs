//! What each webhook endpoint must get, and what it must not. An endpoint has a number, and each of
//! its URLs has a revision.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};

use super::{Arrival, order::Order, timing::Change};
use crate::message::Topic;

/// The path of an endpoint's URL.
pub(crate) fn path(endpoint: usize, revision: usize) -> String {
    format!("/endpoints/{endpoint}/{revision}")
}

#[derive(Default)]
struct Endpoint {
    tenant: &'static str,
    takes_invoices: bool,
    /// Its secrets, each with the change that brought it.
    secrets: Vec<(String, Change)>,
    /// The revision of its URL, likewise.
    url: (usize, Change),
    /// The receiver refuses requests to the revisions below this.
    refused_below: usize,
    deleted: Option<Change>,
}

impl Endpoint {
    fn takes(&self, topic: Topic, tenant: Option<&str>) -> bool {
        let takes_topic = topic == Topic::Many || topic == Topic::Invoice && self.takes_invoices;
        takes_topic && tenant == Some(self.tenant)
    }
}

/// An endpoint whose creation has been answered, and whose deletion has not been asked for.
#[derive(Default)]
struct Live {
    /// The first message that it must get.
    first: usize,
    /// The messages that it has yet to accept.
    owed: BTreeSet<usize>,
    order: Order,
}

#[derive(Default)]
pub(crate) struct Endpoints {
    all: Vec<Endpoint>,
    live: BTreeMap<usize, Live>,
}

impl Endpoints {
    /// Numbers an endpoint that is about to be created.
    pub(crate) fn add(
        &mut self,
        tenant: &'static str,
        takes_invoices: bool,
        secret: String,
    ) -> usize {
        let secrets = vec![(secret, Change::default())];
        self.all.push(Endpoint { tenant, takes_invoices, secrets, ..Endpoint::default() });
        self.all.len() - 1
    }

    pub(crate) fn created(&mut self, endpoint: usize, change: Change) {
        self.live.insert(endpoint, Live { first: change.first, ..Live::default() });
    }

    /// Has the receiver refuse the endpoint's present URL from now on. Returns the next revision.
    pub(crate) fn break_url(&mut self, endpoint: usize) -> usize {
        let endpoint = &mut self.all[endpoint];
        endpoint.refused_below = endpoint.url.0 + 1;
        endpoint.refused_below
    }

    pub(crate) fn moved(&mut self, endpoint: usize, revision: usize, change: Change) {
        self.all[endpoint].url = (revision, change);
    }

    pub(crate) fn rotated(&mut self, endpoint: usize, secret: String, change: Change) {
        self.all[endpoint].secrets.push((secret, change));
    }

    /// A deletion drops the endpoint's messages, so it is owed no more of them, in any order.
    pub(crate) fn deleting(&mut self, endpoint: usize) {
        self.live.remove(&endpoint);
    }

    pub(crate) fn deleted(&mut self, endpoint: usize, change: Change) {
        self.all[endpoint].deleted = Some(change);
    }

    /// Notes a message that is about to be enqueued.
    pub(super) fn expect(&mut self, number: usize, topic: Topic, tenant: Option<&str>) {
        for (_, live) in self.live.iter_mut().filter(|(it, _)| self.all[**it].takes(topic, tenant))
        {
            live.owed.insert(number);
        }
    }

    /// Notes that no endpoint need get a message.
    pub(super) fn excuse(&mut self, number: usize) {
        self.live.values_mut().for_each(|live| _ = live.owed.remove(&number));
    }

    /// Checks a request, and returns whether the receiver is to refuse it.
    pub(crate) fn arrive(
        &mut self,
        (index, revision): (usize, usize),
        arrival: &Arrival,
        is_signed_with: impl Fn(&str) -> bool,
    ) -> Result<bool> {
        let (endpoint, message) =
            (self.all.get(index).context("an unknown endpoint")?, arrival.message);
        // A secret that has been replaced signs beside the new one.
        let mut required =
            endpoint.secrets.iter().rev().take(2).filter(|it| it.1.precedes(arrival));
        let fault = if !endpoint.takes(message.topic, message.tenant.as_deref()) {
            Some("is of another tenant or topic")
        } else if endpoint.deleted.is_some_and(|change| change.precedes(arrival)) {
            Some("was sent after the deletion")
        } else if revision < endpoint.url.0 && endpoint.url.1.precedes(arrival) {
            Some("went to the old URL")
        } else if !required.all(|(secret, _)| is_signed_with(secret))
            || !endpoint.secrets.iter().rev().any(|(secret, _)| is_signed_with(secret))
        {
            Some("lacks a signature")
        } else {
            None
        };
        if let Some(fault) = fault {
            bail!("at endpoint {index}: message {} {fault}", message.number);
        }
        if let Some(Live { first, owed, order }) = self.live.get_mut(&index) {
            let previous = message.previous.filter(|previous| previous >= first);
            let previous = previous.map(|previous| (previous, !owed.contains(&previous)));
            order.check(arrival, previous).with_context(|| format!("at endpoint {index}"))?;
        }
        Ok(revision < endpoint.refused_below)
    }

    pub(crate) fn accept(&mut self, endpoint: usize, number: usize) {
        self.live.entry(endpoint).and_modify(|live| _ = live.owed.remove(&number));
    }

    /// Checks that a live endpoint has accepted all its messages before `end`.
    pub(crate) fn check_accepted(&self, endpoint: usize, end: usize) -> Result<()> {
        match self.live[&endpoint].owed.range(..end).next() {
            Some(number) => bail!("at endpoint {endpoint}: message {number} never arrived"),
            None => Ok(()),
        }
    }

    pub(super) fn check_delivery(&self) -> Result<()> {
        self.live.keys().try_for_each(|&endpoint| self.check_accepted(endpoint, usize::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        ledger::timing::Timing,
        message::{CUSTOMERS, Message, SECOND},
    };

    /// It is answered at the time 0, between messages 2 and 3.
    const CHANGE: Change = Change { at: 0, first: 3 };

    /// A request for one of five messages of a key.
    #[derive(Clone, Copy)]
    struct Request {
        number: usize,
        tenant: &'static str,
        topic: Topic,
        revision: usize,
        secrets: &'static str,
        second: i64,
    }

    fn usual(number: usize) -> Request {
        Request { number, tenant: "acme", topic: Topic::Many, revision: 0, secrets: "a", second: 1 }
    }

    /// The first violation at an endpoint that was created after message 0, and then changed.
    fn verdict(change: fn(&mut Endpoints), requests: impl IntoIterator<Item = Request>) -> String {
        let mut endpoints = Endpoints::default();
        endpoints.add("acme", false, "a".into());
        endpoints.created(0, Change { at: 0, first: 1 });
        (1..5).for_each(|number| endpoints.expect(number, Topic::Many, Some("acme")));
        change(&mut endpoints);
        let arrived = requests.into_iter().try_for_each(|request| {
            let Request { number, tenant, topic, revision, secrets, second } = request;
            let (key, previous, tenant) = (Some(0), number.checked_sub(1), Some(tenant.into()));
            let message = &Message { number, key, previous, tenant, topic, ..Message::default() };
            let timing = Timing { at: second * SECOND, may_be_late: false };
            let arrival = Arrival { message, queue: CUSTOMERS, sequence: number as i64, timing };
            endpoints.arrive((0, revision), &arrival, |secret| secrets.contains(secret))?;
            endpoints.accept(0, number);
            Ok(())
        });
        let error = arrived.and(endpoints.check_delivery()).err();
        error.map_or("".into(), |error| format!("{error:#}").replace("at endpoint 0: ", ""))
    }

    #[test]
    fn a_loss_or_an_inversion_is_caught() {
        let of = |numbers: &[usize]| verdict(|_| {}, numbers.iter().copied().map(usual));
        assert_eq!([of(&[0, 1, 2, 3, 4]), of(&[1, 2, 1, 2, 3, 4])], ["", ""]);
        assert_eq!(of(&[1, 2, 3]), "message 4 never arrived");
        assert!(of(&[1, 3, 2, 4]).starts_with("message 3 came before"));
    }

    #[test]
    fn another_tenants_message_or_a_wrong_signature_is_caught() {
        let of = |request| verdict(|_| {}, [request]);
        let foreign = "message 1 is of another tenant or topic";
        assert_eq!(of(Request { tenant: "globex", ..usual(1) }), foreign);
        assert_eq!(of(Request { topic: Topic::Invoice, ..usual(1) }), foreign);
        assert_eq!(of(Request { secrets: "x", ..usual(1) }), "message 1 lacks a signature");
    }

    #[test]
    fn an_attempt_after_a_deletion_is_caught() {
        let delete = |endpoints: &mut Endpoints| {
            endpoints.deleting(0);
            endpoints.deleted(0, CHANGE);
        };
        assert_eq!(verdict(delete, [usual(2)]), "");
        assert_eq!(verdict(delete, [usual(3)]), "message 3 was sent after the deletion");
        let retry = Request { second: 10, ..usual(2) };
        assert_eq!(verdict(delete, [retry]), "message 2 was sent after the deletion");
    }

    #[test]
    fn an_old_url_is_caught() {
        let of = |revision| {
            let later = [3, 4].map(|number| Request { revision, ..usual(number) });
            verdict(|it| it.moved(0, 1, CHANGE), [usual(1), usual(2)].into_iter().chain(later))
        };
        assert_eq!([of(1), of(0)], ["", "message 3 went to the old URL"]);
    }

    #[test]
    fn after_a_rotation_both_secrets_must_sign() {
        let of = |secrets| {
            let later = [3, 4].map(|number| Request { secrets, ..usual(number) });
            let rotate = |endpoints: &mut Endpoints| endpoints.rotated(0, "b".into(), CHANGE);
            verdict(rotate, [usual(1), usual(2)].into_iter().chain(later))
        };
        let unsigned = "message 3 lacks a signature";
        assert_eq!([of("ba"), of("a"), of("b")], ["", unsigned, unsigned]);
    }
}

//! The handler registry is a destination, and keeps that contract.

use std::{
    mem,
    sync::{Arc, Mutex},
};

use sendoff::{Answer, Delivery, Destination, Envelope, Handled, Handlers, Outcome};
use sendoff_testing::conformance::{
    DestinationHarness, Fault, Received, async_trait, check_destination,
};
use serde_json::Value;

#[derive(Clone, Default)]
struct App(Arc<Mutex<(Vec<Received>, Option<Fault>)>>);

impl App {
    fn take(&self, message: &Envelope) -> Handled {
        let (has, fault) = &mut *self.0.lock().unwrap();
        match fault {
            Some(Fault::Refusing) => return Ok(Answer::Retry("busy".into())),
            Some(Fault::Gone) => return Err("cannot connect".into()),
            _ if message.payload_version > 1 => return Ok(Answer::Fail("unreadable".into())),
            _ => has.push(message.into()),
        }
        fault.map_or(Ok(Answer::Done), |_| Err("the connection was lost".into()))
    }
}

#[async_trait]
impl DestinationHarness for App {
    fn destination(&self) -> Arc<dyn Destination> {
        let app = self.clone();
        let handler = move |message: sendoff::Context| {
            let app = app.clone();
            async move { app.take(&message) }
        };
        Arc::new(Handlers::new().on_topic("conformance.*", handler).unwrap())
    }

    async fn received(&self) -> Vec<Received> {
        mem::take(&mut self.0.lock().unwrap().0)
    }

    async fn impair(&self, fault: Fault) -> bool {
        self.0.lock().unwrap().1 = Some(fault);
        true
    }

    async fn mend(&self, _: Fault) {
        self.0.lock().unwrap().1 = None;
    }

    fn untakeable(&self, mut message: Envelope) -> Option<Envelope> {
        message.payload_version = 2;
        Some(message)
    }
}

#[tokio::test]
async fn the_registry_conforms() {
    let report = check_destination(&App::default()).await;
    report.assert_passed_without(&["full_batches", "answers_in_order"]);
}

/// The other languages' workers are held to the same vectors.
#[tokio::test]
async fn a_topic_goes_to_its_own_handler_or_else_to_the_most_specific_pattern() {
    let vectors: Value =
        serde_json::from_str(include_str!("../../../../clients/vectors.json")).unwrap();
    let mut handlers = Handlers::new();
    for pattern in vectors["handlers"]["patterns"].as_array().unwrap() {
        let name = pattern.as_str().unwrap().to_owned();
        let say_name = move |_: sendoff::Context| {
            let answer: Handled = Ok(Answer::Discard(name.clone()));
            std::future::ready(answer)
        };
        handlers = handlers.on_topic(pattern.as_str().unwrap(), say_name).unwrap();
    }
    for (topic, pattern) in vectors["handlers"]["chosen"].as_object().unwrap() {
        let message = Envelope::new("m", topic, "1", jiff::Timestamp::now());
        let outcomes = handlers.send(&[Delivery::new("q", message)]).await;
        assert_eq!(outcomes, [Outcome::Discarded(pattern.as_str().unwrap().into())], "{topic}");
    }
}

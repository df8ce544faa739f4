//! The HTTP destination, against receivers on loopback.

mod certificates;
#[path = "../common/mod.rs"]
mod common;
mod connections;
#[cfg(feature = "google")]
mod google;
mod guard;
mod keeping;
mod mutual;
mod pki;
mod placeholders;
mod proxy;
mod receiver;
mod reconcile;
mod replies;
mod requests;
mod sender;
mod streams;
mod tokens;

use std::slice;

use sendoff_core::{Delivery, Destination, Outcome};
use sendoff_destinations::http::{Http, Options, Trust};

const SECRET: &str = "whsec_c2VuZG9mZi10ZXN0LXNlY3JldC1udW1iZXItb25l";

fn http(url: &str, options: &Options) -> Http {
    Http::new(&url.parse().unwrap(), options, &mut Trust::default()).unwrap()
}

fn signed() -> Options {
    Options { secrets: vec![SECRET.parse().unwrap()], ..Options::default() }
}

async fn send(http: &Http, delivery: &Delivery) -> Outcome {
    let [outcome] = common::soon(http.send(slice::from_ref(delivery))).await.try_into().unwrap();
    outcome
}

#[track_caller]
fn failure(outcome: Outcome) -> String {
    let Outcome::Failed(reason) = outcome else { panic!("expected Failed, got {outcome:?}") };
    reason
}

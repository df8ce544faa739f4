//! What a queue does in particular cases, at the default bounds.

mod commands;
mod debouncing;
mod expiring;
mod handlers;
mod handovers;
mod holding;
mod isolation;
mod keys;
mod lifecycle;
mod limits;
mod neighbours;
mod outages;
mod pulling;
mod quiet;
mod tenants;
mod watching;

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use sendoff_core::{Delivery, Policy, Retry};

use crate::{
    network::Weather,
    receiver::Reply,
    world::{Settings, World},
};

fn simulate<F: Future<Output = ()>>(test: impl FnOnce() -> F + Send + 'static) {
    assert!(crate::passes(1, test));
}

/// A store that is up to a millisecond away, and never fails.
fn fair() -> Settings {
    Settings { weather: Weather { latency: 1, ..Weather::default() }, ..Settings::default() }
}

/// A world with the one queue `q`, whose receiver goes by the payload and the visits before.
fn world(
    policy: Policy,
    reply: impl Fn(&[u8], usize) -> Reply + Send + Sync + 'static,
) -> Arc<World> {
    let script = move |_: &World, one: &Delivery, before| reply(&one.envelope.payload, before);
    let world = World::new(fair(), script);
    world.queue("q", policy);
    world
}

fn n(number: u32) -> NonZeroU32 {
    NonZeroU32::new(number).unwrap()
}

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn attempts(most: u32) -> Retry {
    Retry { max_attempts: n(most), ..Retry::default() }
}

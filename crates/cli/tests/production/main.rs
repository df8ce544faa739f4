//! The places where Sendoff has to run, and what goes wrong in them, on real servers.
//!
//! Tests named `at_scale_*` have a long form, which `scripts/test-long` runs. Only that holds a
//! relay to the recovery times in `docs/production.md`.

mod captures;
mod clock;
mod failover;
mod moves;
mod network;
mod outbox;
mod pooling;
mod pressure;
mod restarts;
mod restores;
mod roles;
mod scarcity;
mod site;
#[path = "../support/mod.rs"]
mod support;
mod ticking;
mod waking;

use support::{checks, examples, scale, traffic};

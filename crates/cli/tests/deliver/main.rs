//! Delivery from end to end, on real processes.
//!
//! What must never happen is asserted exactly. What must happen gets a generous deadline.
//!
//! Tests named `at_scale_*` have a long form, at default settings, which also holds Sendoff to its
//! speeds and prints what it measures. `scripts/test-long` runs them.

mod answering_later;
mod bad_input;
mod commits;
mod completing;
mod cost;
mod crashes;
mod debounce;
mod dev;
mod expiry;
mod failures;
mod hangups;
mod isolation;
mod lanes;
mod limits;
mod order;
mod refunds;
mod reloading;
mod requests;
mod routing;
mod schedules;
mod secrets;
mod stdout;
#[path = "../support/mod.rs"]
mod support;
mod tailing;
mod tenant_limits;
mod tokens;
mod unknown;
mod webhooks;
mod workers;

use support::{checks, scale, traffic};

//! Delivery from end to end, on real processes.
//!
//! What must never happen is asserted exactly. What must happen gets a generous deadline.
//!
//! Tests named `at_scale_*` have a long form, at default settings, which also holds Sendoff to its
//! speeds and prints what it measures. It takes about 25 minutes and needs a quiet machine:
//!
//! ```sh
//! cargo build --release
//! SENDOFF_FULL=1 SENDOFF_BIN=$PWD/target/release/sendoff \
//!     cargo test --release --test deliver at_scale -- --test-threads 1 --nocapture
//! ```

mod bad_input;
mod checks;
mod commits;
mod cost;
mod crashes;
mod database;
mod dev;
mod failures;
mod lanes;
mod limits;
mod order;
mod refunds;
mod routing;
mod scale;
mod schedules;
mod secrets;
#[path = "../support/mod.rs"]
mod support;
mod traffic;
mod unknown;

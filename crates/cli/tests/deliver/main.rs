//! Delivery from end to end, on real processes.

mod routing;
#[path = "../support/mod.rs"]
mod support;

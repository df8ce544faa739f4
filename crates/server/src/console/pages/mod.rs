//! The pages that only read. Each has a template of its own name.

pub(super) mod attention;
pub(super) mod audit;
pub(super) mod endpoints;
pub(super) mod message;
pub(super) mod messages;
pub(super) mod overview;
pub(super) mod queue;
pub(super) mod queues;
pub(super) mod relays;
pub(super) mod schedules;
pub(super) mod search;
pub(super) mod tenants;

/// The number of rows in a full-page list.
const ROWS: u16 = 50;

/// What handlers and their templates use.
mod prelude {
    pub(super) use askama::Template;
    pub(super) use sendoff::{State, postgres::operations::Location};

    pub(super) use super::ROWS;
    pub(super) use crate::console::{
        format::{Count, Measure, Sentence, When, heading},
        page::{Answer, Page},
        params::Params,
        session::PageRequest,
    };
}

//! Sendoff's relay: drives the sorter and the lanes on Tokio.

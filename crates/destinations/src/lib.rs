//! The places that Sendoff delivers to.

//! The extractor, against the HTTP destination and against requests that were changed on the way.

mod formats;
mod refusals;
mod vectors;

use sendoff_webhook::Secret;

/// A secret made of four letters.
fn secret(text: &str) -> Secret {
    format!("whsec_{}", text.repeat(8)).parse().unwrap()
}

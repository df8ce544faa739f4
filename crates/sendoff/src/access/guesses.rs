//! Limits how fast tokens can be guessed.
//!
//! The limit is the whole server's, since behind a proxy every client has the same address. It counts
//! different tokens and not requests, so a client that keeps sending an old token hinders nobody.

use std::{
    collections::VecDeque,
    fmt,
    sync::Mutex,
    time::{Duration, Instant},
};

use sendoff_core::lock;

/// How many different wrong tokens may be tried within a [`WINDOW`].
const MAX_WRONG: usize = 10;
const WINDOW: Duration = Duration::from_mins(1);

/// When each recent wrong token was first tried, with its digest, oldest first.
#[derive(Default)]
pub(super) struct Guesses(Mutex<VecDeque<(Instant, [u8; 32])>>);

impl Guesses {
    /// Allows a try, and counts it if it was `wrong`. The error says how long to wait.
    pub(super) fn check(&self, wrong: Option<[u8; 32]>, now: Instant) -> Result<(), Duration> {
        let mut recent = lock(&self.0);
        recent.retain(|(at, _)| *at + WINDOW > now);
        if recent.iter().any(|(_, digest)| Some(*digest) == wrong) {
            return Ok(());
        } else if recent.len() == MAX_WRONG {
            return Err(Duration::from_secs((recent[0].0 + WINDOW - now).as_secs() + 1));
        }
        recent.extend(wrong.map(|digest| (now, digest)));
        if recent.len() == MAX_WRONG {
            tracing::warn!(
                "many wrong tokens have been tried, so short tokens are refused for a while"
            );
        }
        Ok(())
    }
}

impl fmt::Debug for Guesses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Guesses")
    }
}

#[test]
fn only_different_wrong_tokens_count_and_each_for_a_minute() {
    let (guesses, start) = (Guesses::default(), Instant::now());
    let check = |wrong: Option<u8>, second| {
        guesses.check(wrong.map(|byte| [byte; 32]), start + Duration::from_secs(second))
    };
    (0..100).for_each(|_| assert_eq!([check(Some(0), 0), check(None, 0)], [Ok(()); 2]));
    (1..10).for_each(|byte| assert_eq!(check(Some(byte), 30), Ok(())));
    assert_eq!([check(Some(10), 40), check(None, 40)], [Err(Duration::from_secs(21)); 2]);
    assert_eq!([check(None, 60), check(Some(10), 60)], [Ok(()); 2]);
    assert!(check(Some(11), 60).is_err());
}

//! Which URL and secret each relay may use. Each revision of a relay's file has its own.

use anyhow::{Result, ensure};

use super::timing::Timing;
use crate::relays::OUTDATED;

/// The path of a relay's URL, which tells the receiver who sent a request, and under which file.
pub(crate) fn path(relay: usize, revision: usize) -> String {
    format!("/relays/{relay}/{revision}")
}

#[derive(Clone, Copy, Default)]
struct File {
    /// The last revision that was written without a mistake.
    written: usize,
    /// The last that the relay said it had loaded, and when it did.
    loaded: (usize, i64),
}

#[derive(Default)]
pub(crate) struct Files([File; OUTDATED + 1]);

impl Files {
    pub(crate) fn revision(&self, relay: usize) -> usize {
        self.0[relay].written
    }

    pub(crate) fn revise(&mut self, relay: usize) {
        self.0[relay].written += 1;
    }

    pub(crate) fn loaded(&mut self, relay: usize, at: i64) {
        self.0[relay].loaded = (self.0[relay].written, at);
    }

    /// Checks a request that came to a revision's URL.
    pub(crate) fn check(&self, relay: usize, revision: usize, timing: Timing) -> Result<()> {
        let File { written, loaded: (loaded, at) } = self.0[relay];
        ensure!(revision <= written, "relay {relay} used the URL of a file that it refused");
        let is_stale = revision < loaded && timing.began_after(at);
        ensure!(!is_stale, "relay {relay} used its old URL after it had reloaded");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::SECOND;

    #[test]
    fn an_old_or_refused_url_is_caught() {
        let mut files = Files::default();
        files.revise(1);
        files.loaded(1, 0);
        let verdict = |relay, revision, seconds, may_be_late| {
            let checked =
                files.check(relay, revision, Timing { at: seconds * SECOND, may_be_late });
            checked.map_or_else(|error| error.to_string(), |()| "".into())
        };
        assert_eq!(verdict(1, 0, 10, false), "relay 1 used its old URL after it had reloaded");
        assert_eq!(verdict(1, 2, 1, false), "relay 1 used the URL of a file that it refused");
        assert_eq!([verdict(1, 1, 10, false), verdict(0, 0, 10, false)], ["", ""]);
        assert_eq!([verdict(1, 0, 1, false), verdict(1, 0, 10, true)], ["", ""]);
    }
}

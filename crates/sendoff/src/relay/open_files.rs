//! The process's limit on open files, and how a relay divides it.

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};

/// For the database's connections, logs, archives and the like.
const RESERVED: usize = 100;
/// Each worker that pulls keeps a few connections open.
const MAX_CLIENTS: usize = 8192;
/// macOS reports no hard limit, and may refuse a soft one above this.
const FALLBACK: u64 = 10_240;

/// How many files the process may have open.
#[derive(Clone, Copy, Debug)]
pub struct OpenFiles(usize);

impl OpenFiles {
    /// Raises the soft limit, which is usually 1,024, as far as the hard limit allows.
    pub fn raise() -> Self {
        let Ok((soft, hard)) = getrlimit(RLIMIT_NOFILE) else { return Self(usize::MAX) };
        let mut higher = [hard, hard.min(FALLBACK)].into_iter().filter(|&limit| limit > soft);
        let raised = higher.find(|&limit| setrlimit(RLIMIT_NOFILE, limit, hard).is_ok());
        Self(raised.unwrap_or(soft).try_into().unwrap_or(usize::MAX))
    }

    /// How many clients the API and the console may have connected.
    pub fn for_clients(self) -> usize {
        (self.0 / 8).clamp(1, MAX_CLIENTS)
    }

    /// How many connections deliveries may have. As many as the clients have are left for name
    /// lookups, and for connections that are closing.
    pub(super) fn for_deliveries(self) -> usize {
        self.0.saturating_sub(RESERVED + 2 * self.for_clients()).max(self.0 / 4)
    }
}

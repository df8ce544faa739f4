//! Notices when files are saved.
//!
//! It polls their paths, which works alike for an editor that renames, a symbolic link that is
//! switched, and a folder that is mounted into a container.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::sleep;

/// A change counts once the files have stayed the same for this long, since saving takes several steps.
const SETTLE_TIME: Duration = Duration::from_millis(100);

/// A file's inode, size and time of change. It is `None` unless the path leads to a regular file.
type Stamp = Option<(u64, u64, i64, i64)>;

/// Watches the configuration file, and the files that it names.
pub(crate) struct Watcher {
    main: PathBuf,
    seen: BTreeMap<PathBuf, Stamp>,
}

impl Watcher {
    /// Make it before reading the file, so that it misses no change.
    pub(crate) fn new(main: &Path) -> Self {
        Self { main: main.into(), seen: [(main.into(), stamp(main))].into() }
    }

    /// Watches these besides the main file, in place of any earlier ones.
    pub(crate) fn also_watch(&mut self, others: &[PathBuf]) {
        let seen = |path: &PathBuf| {
            (path.clone(), self.seen.get(path).copied().unwrap_or_else(|| stamp(path)))
        };
        self.seen = others.iter().chain([&self.main]).map(seen).collect();
    }

    /// Completes once any of them has changed. It can be dropped, and called again.
    pub(crate) async fn changed(&mut self, interval: Duration) {
        let mut last = self.seen.clone();
        loop {
            sleep(if last == self.seen { interval } else { SETTLE_TIME }).await;
            let now = last.keys().map(|path| (path.clone(), stamp(path))).collect();
            if now == last && now != self.seen {
                self.seen = now;
                return;
            }
            last = now;
        }
    }
}

fn stamp(path: &Path) -> Stamp {
    let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

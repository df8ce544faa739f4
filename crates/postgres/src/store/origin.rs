//! What a relay remembers of its database, so that it can tell when commits have been lost.

use std::sync::Mutex;

use sendoff_core::{Time, lock, store::*};

use super::rows;
use crate::pool::Pool;

#[derive(Default)]
pub(super) struct LastSeen(Mutex<Seen>);

#[derive(Clone, Copy, Default)]
struct Seen {
    at: Option<Time>,
    /// Commits are lost newest first, so if this one is there, the relay's earlier ones are too.
    checkpoint: Option<(LaneId, Revision)>,
}

impl LastSeen {
    pub(super) fn heard(&self, now: Time) {
        lock(&self.0).at = Some(now);
    }

    pub(super) fn committed(&self, checkpoint: &Checkpoint) {
        lock(&self.0).checkpoint = Some((checkpoint.lease.lane, checkpoint.cursor.revision));
    }

    /// Has the "hold" queues paused if the database is a copy, or is not as this relay left it.
    pub(super) async fn detect_copy(&self, pool: &Pool) -> Result<()> {
        let Seen { at, checkpoint } = *lock(&self.0);
        let (lane, revision) = checkpoint.unzip();
        let params = params![
            at.map(|at| at.0) => INT8, lane => INT4, revision.map(|revision| revision.number) => INT8,
            revision.map(|revision| revision.nonce) => INT8,
        ];
        rows(pool, "select sendoff.detect_copy(sendoff.moment($1), $2, $3, $4)", params).await?;
        lock(&self.0).checkpoint = None;

        let sql =
            "select name, pause_reason from sendoff.subscriptions where pause_reason is not null";
        for paused in rows(pool, sql, &[]).await? {
            let (queue, reason): (&str, &str) = (paused.get(0), paused.get(1));
            tracing::warn!(
                queue,
                "paused, as {reason}: compare its backlog with the receiver's records, and then \
                 run `sendoff queues resume`"
            );
        }
        Ok(())
    }
}

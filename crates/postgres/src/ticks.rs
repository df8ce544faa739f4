//! Asking the database to enqueue schedules' ticks as they fall due.

use std::{convert::Infallible, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::{Database, Error, VERSION, pool::PATIENCE};

/// When a schedule is next due, if any is.
pub(crate) type Due = Option<Instant>;

/// The database gives a wait, and not a time, so that this machine's clock does not matter.
pub(crate) fn due_in(micros: Option<u64>) -> Due {
    micros.map(|micros| Instant::now() + Duration::from_micros(micros))
}

impl Database {
    /// Ticks schedules until it is dropped. It runs no statement until `heard` says that one is due,
    /// and after a failure it waits to hear again.
    pub(crate) async fn keep_ticking(&self, mut heard: watch::Receiver<Due>) -> Infallible {
        // Ticking has its own connection, so that its timeout does not retire the relay's.
        let database = self.apart("sendoff schedules", 1, PATIENCE);
        let (mut due, mut failing): (Due, _) = (None, false);
        loop {
            tokio::select! {
                biased;
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    let ticked = database.tick().await;
                    if let (Err(error), false) = (&ticked, failing) {
                        tracing::warn!("cannot tick the schedules, and will keep trying: {error}");
                    }
                    failing = ticked.is_err();
                    due = due_in(ticked.unwrap_or_default());
                }
                _ = heard.changed() => due = *heard.borrow_and_update(),
            }
        }
    }

    /// Enqueues every tick that is due. It can be dropped midway.
    #[doc(hidden)]
    pub async fn tick_due(&self) -> Result<(), Error> {
        while self.tick().await? == Some(0) {}
        Ok(())
    }

    /// Enqueues a page of ticks, and returns the microseconds until more are due.
    async fn tick(&self) -> Result<Option<u64>, Error> {
        let sql = "select due_in, failed from sendoff.tick_schedules($1)";
        let row = self.pool.query_one(sql, params![VERSION => INT4]).await?;
        if let failed @ [first, ..] = &row.get::<_, Vec<String>>("failed")[..] {
            tracing::warn!(
                count = failed.len(),
                first,
                "schedules cannot tick; `sendoff schedules list --state failing` says why"
            );
        }
        Ok(row.get::<_, Option<i64>>("due_in").map(i64::unsigned_abs))
    }
}

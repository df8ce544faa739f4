//! Commits the checkpoints of all a relay's lanes together, so that they share a disk flush.

use std::{iter, sync::Arc};

use sendoff_core::{
    lane::Journal,
    store::{Changes, Checkpoint, Store},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use crate::{context::Lost, monitor::Monitor};

/// The most checkpoints in one commit.
const TOGETHER: usize = 256;

struct Job {
    checkpoint: Box<Checkpoint>,
    /// With its queue's name, if there is an observer.
    journal: Option<(Arc<str>, Journal)>,
    done: oneshot::Sender<()>,
}

impl Job {
    fn rows(&self) -> usize {
        let Changes { rows, unparked, attempts, chunks, unblocked, follow_ups, .. } =
            &self.checkpoint.changes;
        rows.len()
            + unparked.len()
            + attempts.len()
            + chunks.len()
            + unblocked.len()
            + follow_ups.len()
    }
}

/// Takes the jobs for one commit, oldest first. Large ones wait once it has `most` rows, so that
/// lanes which are parking a flood do not keep the others from claiming.
fn next_jobs(waiting: &mut Vec<Job>, most: usize) -> Vec<Job> {
    let mut rows = 0;
    let goes = |job: &mut Job| {
        let goes = rows < most || job.rows() <= most / TOGETHER;
        rows += job.rows();
        goes
    };
    waiting.extract_if(.., goes).take(TOGETHER).collect()
}

pub(crate) struct Commits(mpsc::UnboundedSender<Job>);

impl Commits {
    /// Returns the handle, and the task that serves it. A commit has about `rows` at most.
    pub(crate) fn new(
        store: Arc<dyn Store>,
        monitor: Monitor,
        rows: usize,
    ) -> (Self, impl Future<Output = ()>) {
        let (sender, mut receiver) = mpsc::unbounded_channel::<Job>();
        let task = async move {
            let mut waiting = Vec::new();
            while !waiting.is_empty() || receiver.recv_many(&mut waiting, 1).await > 0 {
                waiting.extend(iter::from_fn(|| receiver.try_recv().ok()));
                let jobs = next_jobs(&mut waiting, rows);
                let checkpoints: Vec<_> = jobs.iter().map(|job| &*job.checkpoint).collect();
                let failed = |took| {
                    let journals = jobs.iter().flat_map(|job| &job.journal);
                    journals.for_each(|(queue, journal)| monitor.unrecorded(queue, journal, took));
                };
                let (began, commit) = (Instant::now(), || store.commit(&checkpoints));
                let answers = monitor.insist("record outcomes", commit, failed).await;
                let took = began.elapsed();
                for (job, answer) in jobs.into_iter().zip(answers.unwrap_or_default()) {
                    match (&job.journal, &answer) {
                        (Some((queue, journal)), Ok(())) => monitor.recorded(queue, journal, took),
                        (Some((queue, journal)), _) => monitor.unrecorded(queue, journal, took),
                        (None, _) => {}
                    }
                    _ = answer.map(|()| job.done.send(()));
                }
            }
        };
        (Self(sender), task)
    }

    pub(crate) async fn commit(
        &self,
        checkpoint: Box<Checkpoint>,
        journal: Option<(Arc<str>, Journal)>,
    ) -> Result<(), Lost> {
        let (done, committed) = oneshot::channel();
        self.0.send(Job { checkpoint, journal, done }).map_err(|_| Lost)?;
        committed.await.map_err(|_| Lost)
    }
}

//! Commits the checkpoints of all a relay's lanes together, so that they share a disk flush.

use std::{iter, sync::Arc};

use futures_util::{FutureExt, TryFutureExt};
use sendoff_core::{
    lane::CheckpointEvents,
    store::{Changes, Checkpoint, LoadedMessage, Position, Store},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use crate::{context::Lost, monitor::Monitor};

/// The most checkpoints in one commit.
const MAX_CHECKPOINTS: usize = 256;

struct Job {
    checkpoint: Box<Checkpoint>,
    /// The queue's name and the checkpoint's events, if there is an observer.
    events: Option<(Arc<str>, CheckpointEvents)>,
    /// The few messages that the lane will load next.
    load: Option<Vec<Position>>,
    done: oneshot::Sender<Option<Vec<LoadedMessage>>>,
}

impl Job {
    fn rows(&self) -> usize {
        let Changes { rows, unparked, attempts, chunks, unblocked, follow_ups, replies, .. } =
            &self.checkpoint.changes;
        // A kibibyte of a reply takes about as long to write as a row.
        let replies = replies.iter().filter_map(|it| it.reply.kept());
        rows.len()
            + unparked.len()
            + attempts.len()
            + chunks.len()
            + unblocked.len()
            + follow_ups.len()
            + replies.map(|kept| kept.body.len().div_ceil(1024)).sum::<usize>()
    }
}

/// Takes the jobs for one commit, oldest first. Once it has `most` rows it adds only small ones, so
/// that lanes which are parking many messages do not keep the others from claiming.
fn next_jobs(waiting: &mut Vec<Job>, most: usize) -> Vec<Job> {
    let mut rows = 0;
    let goes = |job: &mut Job| {
        let goes = rows < most || job.rows() <= most / MAX_CHECKPOINTS;
        rows += job.rows();
        goes
    };
    waiting.extract_if(.., goes).take(MAX_CHECKPOINTS).collect()
}

pub(crate) struct Committer(mpsc::UnboundedSender<Job>);

impl Committer {
    /// Returns the handle, and the task that serves it. A commit writes about `rows` rows at most.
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
                    let events = jobs.iter().flat_map(|job| &job.events);
                    events.for_each(|(queue, events)| monitor.unrecorded(queue, events, took));
                };
                // The first job that has a load gets it in the same call. A repeat leaves it out, in case the
                // load is what failed.
                let mut load =
                    jobs.iter().find_map(|job| Some((job.checkpoint.lease, job.load.as_ref()?)));
                let commit = || match load.take() {
                    Some((lease, load)) => store.commit_and_load(&checkpoints, lease, load),
                    None => store.commit(&checkpoints).map_ok(|answers| (answers, None)).boxed(),
                };
                let began = Instant::now();
                let answered = monitor.retry_with("record outcomes", commit, failed).await;
                let ((answers, mut loaded), took) = (answered.unwrap_or_default(), began.elapsed());
                for (job, answer) in jobs.into_iter().zip(answers) {
                    match (&job.events, &answer) {
                        (Some((queue, events)), Ok(())) => monitor.recorded(queue, events, took),
                        (Some((queue, events)), _) => monitor.unrecorded(queue, events, took),
                        (None, _) => {}
                    }
                    let loaded = job.load.and_then(|_| loaded.take());
                    _ = answer.map(|()| job.done.send(loaded));
                }
            }
        };
        (Self(sender), task)
    }

    /// Returns the messages of `load` too, if the store has read them.
    pub(crate) async fn commit(
        &self,
        checkpoint: Box<Checkpoint>,
        events: Option<(Arc<str>, CheckpointEvents)>,
        load: Option<Vec<Position>>,
    ) -> Result<Option<Vec<LoadedMessage>>, Lost> {
        let (done, committed) = oneshot::channel();
        self.0.send(Job { checkpoint, events, load, done }).map_err(|_| Lost)?;
        committed.await.map_err(|_| Lost)
    }
}

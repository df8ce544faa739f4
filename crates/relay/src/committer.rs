//! Commits the checkpoints of all a relay's lanes together, so that they share a disk flush.

use std::sync::Arc;

use sendoff_core::store::{Checkpoint, Store};
use tokio::sync::{mpsc, oneshot};

use crate::context::{Lost, persist};

/// The most checkpoints in one commit.
const TOGETHER: usize = 256;

type Job = (Box<Checkpoint>, oneshot::Sender<()>);

pub(crate) struct Commits(mpsc::UnboundedSender<Job>);

impl Commits {
    /// Returns the handle, and the task that serves it.
    pub(crate) fn new(store: Arc<dyn Store>) -> (Self, impl Future<Output = ()>) {
        let (sender, mut receiver) = mpsc::unbounded_channel::<Job>();
        let task = async move {
            let mut jobs = Vec::new();
            while receiver.recv_many(&mut jobs, TOGETHER).await > 0 {
                let checkpoints: Vec<_> =
                    jobs.iter().map(|(checkpoint, _)| &**checkpoint).collect();
                let answers = persist("record outcomes", || store.commit(&checkpoints)).await;
                for ((_, done), answer) in jobs.drain(..).zip(answers.unwrap_or_default()) {
                    _ = answer.map(|()| done.send(()));
                }
            }
        };
        (Self(sender), task)
    }

    pub(crate) async fn commit(&self, checkpoint: Box<Checkpoint>) -> Result<(), Lost> {
        let (done, committed) = oneshot::channel();
        self.0.send((checkpoint, done)).map_err(|_| Lost)?;
        committed.await.map_err(|_| Lost)
    }
}

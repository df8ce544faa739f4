//! Joins the calls that many attempts make at once into one statement.

use std::sync::Mutex;

use sendoff_core::lock;
use tokio::sync::{self, oneshot};

/// One caller at a time runs a batch, for itself and for all that are waiting. There is no task, so
/// it costs nothing while idle, and works on whichever runtime calls it.
pub(super) struct Batcher<In, Out> {
    waiting: Mutex<Vec<(In, oneshot::Sender<Out>)>>,
    running: sync::Mutex<()>,
}

impl<In, Out> Batcher<In, Out> {
    pub(super) fn new() -> Self {
        Self { waiting: Mutex::default(), running: sync::Mutex::default() }
    }

    /// Returns the answer to `input`, from a batch that began after this call did. `run` answers each
    /// input in order. There is no answer if the caller that ran the batch was dropped.
    pub(super) async fn call<F>(&self, input: In, run: impl FnOnce(Vec<In>) -> F) -> Option<Out>
    where
        F: Future<Output = Vec<Out>>,
    {
        let (sender, mut answer) = oneshot::channel();
        lock(&self.waiting).push((input, sender));
        let _turn = tokio::select! {
            biased;
            answer = &mut answer => return answer.ok(),
            turn = self.running.lock() => turn,
        };
        let batch = std::mem::take(&mut *lock(&self.waiting));
        let (inputs, senders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        if !inputs.is_empty() {
            let outputs = Box::pin(run(inputs)).await;
            senders.into_iter().zip(outputs).for_each(|(sender, output)| _ = sender.send(output));
        }
        answer.await.ok()
    }
}

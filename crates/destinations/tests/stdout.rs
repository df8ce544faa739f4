//! The stdout destination, against real pipes.

mod common;

use std::{
    future::poll_fn,
    io::{self, BufWriter, Read, Write},
    slice,
    task::Poll,
    thread,
};

use common::{canonical, delivery, held, soon};
use sendoff_core::{Delivery, Destination, Outcome};
use sendoff_destinations::stdout::Stdout;

/// More than a pipe holds.
fn large(mut delivery: Delivery) -> Delivery {
    delivery.envelope.payload = vec![b'x'; 1 << 20].into();
    delivery
}

async fn poll_once(future: &mut (impl Future + Unpin)) -> bool {
    poll_fn(|cx| Poll::Ready(std::pin::Pin::new(&mut *future).poll(cx).is_ready())).await
}

#[tokio::test]
async fn batches_of_many_queues_arrive_whole() {
    let (reader, writer) = io::pipe().unwrap();
    let reading = thread::spawn(|| io::read_to_string(reader).unwrap());
    let stdout = Stdout::redirected(writer);
    let mut queues = tokio::task::JoinSet::new();
    for queue in 0..20 {
        let stdout = stdout.clone();
        queues.spawn(async move {
            let batch: Vec<_> = (0..500).map(|n| delivery(&format!("{queue}\n{n}"))).collect();
            assert_eq!(stdout.send(&batch).await, vec![Outcome::Delivered; 500]);
            batch.iter().map(|one| canonical(one) + "\n").collect::<String>()
        });
    }
    let batches = soon(queues.join_all()).await;
    drop(stdout);
    let output = reading.join().unwrap();
    assert_eq!(output.lines().count(), 10_000);
    assert!(batches.iter().all(|batch| output.contains(batch)));
}

#[tokio::test]
async fn a_closed_pipe_fails_even_behind_a_buffer() {
    let stdout = Stdout::redirected(io::pipe().unwrap().1);
    assert!(matches!(soon(stdout.send(&[held("a")])).await[..], [Outcome::Failed(_)]));
    let stdout = Stdout::redirected(BufWriter::new(io::pipe().unwrap().1));
    assert!(matches!(soon(stdout.send(&[delivery("a")])).await[..], [Outcome::Failed(_)]));
}

#[tokio::test]
async fn a_pipe_that_closes_partway_is_unknown_under_hold() {
    let (mut reader, writer) = io::pipe().unwrap();
    thread::spawn(move || reader.read_exact(&mut [0]));
    let outcomes = soon(Stdout::redirected(writer).send(&[large(held("a"))])).await;
    assert!(matches!(outcomes[..], [Outcome::Unknown(_)]), "{outcomes:?}");
}

#[tokio::test]
async fn a_blocked_pipe_leaves_the_runtime_free_and_an_abandoned_batch_unwritten() {
    let (reader, writer) = io::pipe().unwrap();
    let stdout = Stdout::redirected(writer);
    let (first, abandoned, last) =
        ([large(delivery("first"))], [delivery("no")], [delivery("last")]);
    let mut blocked = stdout.send(&first);
    assert!(!poll_once(&mut blocked).await);
    assert!(!poll_once(&mut stdout.send(&abandoned)).await);

    let reading = thread::spawn(|| io::read_to_string(reader).unwrap());
    assert_eq!(soon(blocked).await, [Outcome::Delivered]);
    assert_eq!(soon(stdout.send(&last)).await, [Outcome::Delivered]);
    drop(stdout);
    assert!(reading.join().unwrap().lines().eq([canonical(&first[0]), canonical(&last[0])]));
}

/// Takes five bytes, fails once, and then works, like a disk that fills and is cleared.
struct Flaky(io::PipeWriter, u32);

impl Write for Flaky {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1 += 1;
        match self.1 {
            1 => self.0.write(&bytes[..5]),
            2 => Err(io::ErrorKind::StorageFull.into()),
            _ => self.0.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[tokio::test]
async fn a_torn_line_does_not_spoil_the_next() {
    let (reader, writer) = io::pipe().unwrap();
    let (stdout, message) = (Stdout::redirected(Flaky(writer, 0)), delivery("a"));
    assert!(matches!(stdout.send(slice::from_ref(&message)).await[..], [Outcome::Failed(_)]));
    assert_eq!(stdout.send(slice::from_ref(&message)).await, [Outcome::Delivered]);
    drop(stdout);
    assert_eq!(io::read_to_string(reader).unwrap(), format!("{{\"id\"\n{}\n", canonical(&message)));
}

//! Expiry and debounce, on the outbox's clock.

use std::time::Duration;

use sendoff::{Answer, Debounce, Handlers, NewMessage, Producer, QueueBuilder, State};
use sendoff_testing::Outbox;

const MINUTE: Duration = Duration::from_mins(1);

fn outbox(queue: QueueBuilder, answer: Answer) -> Outbox {
    let handler = move |_| std::future::ready(Ok(answer.clone()));
    Outbox::new().queue(queue.build().unwrap(), Handlers::new().on_topic("t", handler).unwrap())
}

#[tokio::test]
async fn a_message_expires_as_the_clock_passes_its_time() {
    let queue = QueueBuilder::new("q").backoff(60 * MINUTE, 60 * MINUTE).expire_after(10 * MINUTE);
    let outbox = outbox(queue, Answer::Retry("not now".into()));
    let own = outbox.enqueue(NewMessage::text("t", "1").expires_at(MINUTE)).await.unwrap();
    let queues = outbox.enqueue(NewMessage::text("t", "2")).await.unwrap();
    outbox.advance(2 * MINUTE).await;
    assert_eq!(outbox.assert_state("q", &own, State::Expired).past.attempts, 1);
    outbox.assert_state("q", &queues, State::Retrying);
    outbox.advance(9 * MINUTE).await;
    outbox.assert_state("q", &queues, State::Expired);
}

#[tokio::test]
async fn a_burst_is_delivered_once_by_its_max_wait() {
    let outbox = outbox(QueueBuilder::new("q"), Answer::Done);
    let call = async |payload: &str, commits: bool| {
        let burst = Debounce::new("k", 3 * MINUTE).max_wait(5 * MINUTE);
        let mut tx = outbox.begin();
        let id = Producer::new().debounce(&mut tx, NewMessage::text("t", payload), burst).await;
        if commits {
            tx.commit().unwrap();
        }
        id.unwrap()
    };
    let id = call("1", true).await;
    for payload in ["2", "3"] {
        outbox.advance(2 * MINUTE).await;
        assert_eq!(call(payload, true).await, id);
    }
    call("0", false).await;
    outbox.assert_state("q", &id, State::Scheduled);
    outbox.advance(MINUTE + MINUTE / 10).await;
    outbox.assert_state("q", &id, State::Delivered);

    // An operator's discard does not take later calls with it.
    let discarded = call("4", true).await;
    outbox.deliver().await;
    outbox.discard("q", &discarded);
    outbox.deliver().await;
    call("5", true).await;
    outbox.advance(4 * MINUTE).await;
    let delivered = outbox.in_state("q", State::Delivered);
    assert!(delivered.iter().map(|it| &it.payload).eq(["3", "5"]), "{delivered}");
}

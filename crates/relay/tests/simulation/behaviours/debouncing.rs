//! A debounce changes a message, and tells no lane.

use sendoff_core::State;
use tokio::time::sleep;

use super::{fair, secs, simulate};
use crate::{
    ms,
    network::Weather,
    receiver::Reply,
    world::{Settings, World},
};

/// The answers to loads are often late, so a message falls due between its read and its start.
#[test]
fn a_message_is_sent_with_the_last_payload_that_it_was_given() {
    simulate(|| async {
        let weather = Weather { latency: 3, stalls: 0.3, ..Weather::default() };
        let (arrive, arrivals) = std::sync::mpsc::channel();
        let world = World::new(Settings { weather, ..fair() }, move |_, delivery, _| {
            _ = arrive.send((delivery.envelope.id.clone(), delivery.envelope.payload.clone()));
            Reply::delivered(1)
        });
        world.queue("q", Default::default());
        let _relay = world.relay();
        let burst = async |start| {
            sleep(ms(start)).await;
            let (mut message, wait) = (world.message("q", None, "0"), ms(400));
            message.available_at = (world.store.now() + wait).timestamp();
            world.store.enqueue(message.clone());
            for call in 1..10 {
                sleep(ms(fastrand::u64(200..420))).await;
                let (mut next, mut transaction) = (message.clone(), world.store.begin());
                next.payload = call.to_string().into();
                next.available_at = (world.store.now() + wait).timestamp();
                if !transaction.replace(next.clone()) {
                    break;
                }
                sleep(ms(fastrand::u64(..30))).await;
                assert!(transaction.commit());
                message = next;
            }
            (message.id, message.payload)
        };
        let mut last = futures_util::future::join_all((0..300).map(|n| burst(n * 100))).await;
        world.reach("q", State::Delivered, 300, secs(60)).await;
        let mut sent = Vec::from_iter(arrivals.try_iter());
        last.sort();
        sent.sort();
        assert_eq!(sent, last);
    });
}

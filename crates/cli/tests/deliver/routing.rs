//! Which queues get a message.

use crate::{
    checks::{assert_key_order, assert_once_each},
    support::{App, Receiver, Reply, eventually},
};

fn queue(name: &str, topics: &str, receiver: &Receiver, settings: &str) -> String {
    format!("[queues.{name}]\ntopics = {topics}\nhttp.url = '{}'\n{settings}\n", receiver.url)
}

#[test]
fn a_message_goes_once_to_each_queue_that_takes_it_at_that_queues_pace() {
    let (orders, stuck) = (Receiver::ok(), Receiver::new(|_| Reply::never()));
    let app = App::with(
        &[
            &queue("orders", "['orders.*', '*.created']", &orders, ""),
            &queue("stuck", "['orders.created']", &stuck, "timeout = '1h'"),
            "[queues.all]\ntopics = ['*']\nstdout = {}",
        ]
        .concat(),
    );
    let relay = app.serve();
    let topics = ["orders.created", "orders.paid", "users.deleted"];
    let ids = topics.map(|topic| app.enqueue(topic, "k", topic));
    app.await_states("orders", "delivered 2");
    app.await_states("all", "delivered 3");

    assert_eq!(orders.bodies(), topics[..2]);
    assert_eq!(stuck.await_body("orders.created").id(), ids[0]);
    let printed = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["id"].clone();
    let stdout = relay.stdout();
    assert_eq!(stdout.lines().map(printed).collect::<Vec<_>>(), ids);
}

#[test]
fn unrouted_messages_go_to_the_first_queue_that_takes_them_ahead_of_newer_ones() {
    let (first, second) = (Receiver::ok(), Receiver::ok());
    let mut config = "[queues.marker]\ntopics = ['marker']\nstdout = {}\n".to_owned();
    let app = App::with(&config);
    let _sorter = app.serve();
    // More than one round holds.
    app.enqueue_numbers("q", "n % 50", 0..9000);
    app.enqueue("elsewhere", "", "stays unrouted");
    app.enqueue("marker", "", "sorted");
    app.await_states("marker", "delivered 1");

    config += &queue("first", "['q']", &first, "");
    app.config(&config);
    let _relay = app.serve();
    app.enqueue_numbers("q", "n % 50", 9000..9100);
    app.await_states("first", "delivered 9100");
    assert_once_each(&first.arrivals(), 9100);
    assert_key_order(&first.arrivals(), 9100);

    app.config(&(config + &queue("second", "['q', 'elsewhere']", &second, "")));
    let _relay = app.serve();
    app.enqueue("q", "", "new");
    second.await_body("new");
    app.await_states("second", "delivered 2");
    second.await_body("stays unrouted");
}

#[test]
fn a_new_queue_starts_now_at_the_earliest_or_at_a_time() {
    let [old, now, earliest, since] = [(); 4].map(|()| Receiver::ok());
    let app = App::with(&old.queue("q", ""));
    let _relay = app.serve();
    app.enqueue_numbers("q", "n % 3", 0..100);
    let time = app.sql("select to_json(clock_timestamp())");
    app.enqueue_numbers("q", "n % 3", 100..200);
    app.await_states("q", "delivered 200");

    app.config(
        &[
            queue("now", "['q']", &now, ""),
            queue("earliest", "['q']", &earliest, "start = 'earliest'"),
            queue("since", "['q']", &since, &format!("start = {time}")),
        ]
        .concat(),
    );
    let relay = app.serve();
    app.enqueue_numbers("q", "n % 3", 200..250);
    app.await_states("earliest", "delivered 250");
    // The start has no effect on a queue that exists.
    relay.stop();
    let _relay = app.serve();
    app.enqueue_numbers("q", "n % 3", 250..300);

    let queues =
        [("q", &old, 0), ("now", &now, 200), ("earliest", &earliest, 0), ("since", &since, 100)];
    for (name, receiver, first) in queues {
        app.await_states(name, &format!("delivered {}", 300 - first));
        let arrivals = receiver.arrivals();
        assert!(arrivals.iter().all(|arrival| arrival.number() >= first), "{name}");
        assert_once_each(&arrivals, 300 - first);
        assert_key_order(&arrivals, 300 - first);
    }
}

#[test]
fn an_old_replica_does_not_unsubscribe_a_new_one() {
    let receiver = Receiver::ok();
    let app = App::with(&queue("q", "['old', 'new']", &receiver, ""));
    app.declare();
    app.config(&queue("q", "['old']", &receiver, ""));
    let _relay = app.serve();
    app.enqueue("new", "", "a");
    eventually("it arrives", || receiver.bodies() == ["a"]);
}

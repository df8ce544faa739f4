//! Which queues get a message.

use crate::support::{App, Receiver};

#[test]
fn a_committed_message_is_delivered() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    let relay = app.serve();
    let id = app.enqueue("q", "k", "a");
    app.enqueue_numbers("q", "n % 3", 0..10);
    assert_eq!(receiver.await_body("a").id(), id);
    app.await_states("q", "delivered 11");
    relay.stop();
}

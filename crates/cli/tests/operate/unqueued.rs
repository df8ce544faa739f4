//! Messages that no queue has yet.

use crate::{column, support::*};

#[test]
fn a_queue_with_unsorted_messages_is_deleted_only_by_force() {
    let receiver = Receiver::ok();
    let app = App::with(&(receiver.queue("q", "") + &receiver.queue("r", "")));
    app.cli("apply").ok();
    let id = app.enqueue("r", "", "");
    app.enqueue("q", "", "");
    app.config(&(receiver.queue("q", "") + &receiver.queue("new", "")));
    assert!(
        app.cli("apply --dry-run").ok().stdout.contains("- queue r, with 1 message undelivered")
    );
    app.cli("apply").refused(&["undelivered messages (1)"]);
    assert_eq!(app.sql(r#"select sendoff.delete_queue('r', false, '{"actor": "a"}')"#), "1");
    assert_eq!(app.json("status")["unsorted"], 2);
    assert_eq!(column(&app.json("queues list")["queues"], "name"), ["q", "r"]);

    app.cli("queues delete r").refused(&["undelivered messages (1)"]);
    assert_eq!(app.json("queues delete r --force")["undelivered"], 1);
    assert!(app.cli(&format!("messages show {id}")).ok().stdout.contains("has been deleted"));
}

#[test]
fn unsorted_messages_reach_both_the_topics_that_go_and_those_that_come() {
    let receiver = Receiver::ok();
    let taking = |queue, topics| receiver.queue(queue, "").replace(&format!("['{queue}']"), topics);
    let app = App::with(&taking("q", "['q', 'moved']"));
    app.cli("apply").ok();
    app.enqueue("moved", "", "");
    app.config(&(taking("q", "['q']") + &taking("new", "['moved']")));
    app.cli("apply").ok();
    assert_eq!([app.states("q"), app.states("new")], ["pending 1", "pending 1"]);

    // The old topic and the new policy would make a loop.
    app.enqueue("q", "", "");
    app.config(
        &(taking("q", "['next']") + "delivered_topic = 'q'\n" + &taking("new", "['moved']")),
    );
    app.cli("apply").ok();
    assert_eq!(app.states("q"), "pending 2");
    assert_eq!(app.sql("select topics from sendoff.queues where name = 'q'"), "{next}");
    assert_eq!(app.number("select count(*) from sendoff.audit_log"), 3);
}

#[test]
fn they_are_listed_on_request() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    let [a, b, delivered] = ["a", "b", "q"].map(|topic| app.enqueue(topic, topic, ""));
    app.cli("run-once --budget 5m").ok();
    let unsorted = app.enqueue("q", "", "");
    assert!(app.cli("messages list").ok().stderr.contains("1 unsorted, 2 unrouted"));
    assert_eq!(app.listed("--state unsorted"), [unsorted.as_str()]);
    assert_eq!(app.listed("--state unrouted --topic b*"), [b.as_str()]);
    assert_eq!(app.listed("--state unrouted --key a --since 1h"), [a.as_str()]);
    assert!(app.cli("messages list --state unrouted").ok().stdout.contains("unrouted"));

    let (mut ids, mut after) = (Vec::new(), Some(String::new()));
    while let Some(cursor) = after {
        let page = app
            .json(&format!("messages list --state unsorted,unrouted,delivered --limit 1 {cursor}"));
        ids.extend(column(&page["messages"], "id"));
        after = page["next"].as_str().map(|next| format!("--after {next}"));
    }
    assert_eq!(ids, [a, b, unsorted, delivered]);
    for command in ["list", "discard --reason r"] {
        app.cli(&format!("messages {command} --queue q --state unrouted"))
            .refused(&["in no queue"]);
    }
}

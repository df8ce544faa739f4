//! Bursts, from the call to the receiver.

use serde_json::json;

use crate::support::{api::*, *};

const PAGE: &str = include_str!("../../../../docs/debounce.md");

fn call(session: &Session, payload: &str, wait: &str) -> String {
    session.sql(&format!("select sendoff.debounce('q', '{payload}', 'k', '{wait}')"))
}

#[test]
fn the_recipe_runs() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("search", "").replace("['search']", "['search.*']"));
    app.cli("apply").ok();
    app.sql(&examples(PAGE, "sql").concat());
    let script = format!("sendoff() {{ \"$0\" \"$@\"; }}\n{}", examples(PAGE, "sh").concat());
    let mut shell = without_settings("sh");
    shell.args(["-exc", &script]).arg(binary()).current_dir(app.dir());
    Process::spawn(shell.env("DATABASE_URL", &app.url)).wait().ok();
    let api = app.listen();
    let id =
        api.send(ENQUEUE, "POST debounce", "", examples(PAGE, "json")[0]).json(200)["id"].clone();

    app.await_states("search", "delivered 3");
    let arrivals = receiver.arrivals();
    let [first, _, last] = &arrivals[..] else { panic!("{arrivals:?}") };
    assert_eq!((first.key(), first.json()), ("product-7", json!({ "product": 7, "price": 12 })));
    assert_eq!(id, last.id());

    let message = json!({ "topic": "q", "payload": 1 });
    let post = |body| api.call("POST debounce", body);
    post(json!({ "key": "", "wait": "1s", "message": message })).refused(400, "key");
    post(json!({ "key": "k", "wait": "soon", "message": message })).refused(400, "wait");
    post(json!({ "key": "k", "wait": "2s", "max_wait": "1s", "message": message }))
        .refused(400, "max_wait");
    let named = json!({ "topic": "q", "payload": 1, "id": "mine" });
    post(json!({ "key": "k", "wait": "1s", "message": named })).refused(400, "id");
    assert_eq!(api.send(READ, "POST debounce", "", examples(PAGE, "json")[0]).status, 403);
    app.cli("debounce --topic q --key k --wait 1s").refused(&["--payload"]);
}

#[test]
fn each_queue_gets_the_last_payload_once_a_call_that_outlasts_the_wait_has_ended() {
    let receiver = Receiver::ok();
    let other = receiver.queue("other", "on_unknown = 'hold'").replace("['other']", "['q']");
    let app = App::with(&(receiver.queue("q", "") + &other));
    let (_relay, producer) = (app.serve(), app.connect());
    for (round, ending) in [(1, "commit"), (2, "rollback")] {
        let claims =
            || app.number("select count(*) from sendoff.checkpoints where not isempty(claimed)");
        let before = claims();
        let id = call(&producer, "1", "1500ms");
        producer.sql("begin");
        assert_eq!(call(&producer, "2", "1500ms"), id);
        eventually("the lanes find it locked", || claims() >= before + 4);
        producer.sql(ending);
        for queue in ["q", "other"] {
            app.await_states(queue, &format!("delivered {round}"));
        }
    }
    assert_eq!(receiver.bodies(), ["2", "2", "1", "1"]);
}

#[test]
fn a_call_is_not_lost_to_what_was_done_to_its_burst_before() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    let (_relay, old_snapshot) = (app.serve(), app.connect());
    let waiting =
        || app.sql("select id from sendoff.messages where queue = 'q' and state = 'scheduled'");
    let mut id = call(&app, "0", "1h");
    for (number, verb) in ["run", "discard", "cancel", "erase"].into_iter().enumerate() {
        eventually_eq(waiting, id.as_str());
        if verb != "erase" {
            old_snapshot.sql("begin isolation level repeatable read; select 1");
        }
        app.cli(&format!("messages {verb} --queue q {id} --reason test")).ok();
        receiver.await_count(1);
        id = call(&old_snapshot, &(number + 1).to_string(), "1h");
        old_snapshot.sql("commit");
    }
    eventually_eq(waiting, id.as_str());
    assert_eq!(app.sql(&format!("select sendoff.cancel('{id}')")), "cancelled");
    let id = call(&app, "5", "1h");
    eventually_eq(waiting, id.as_str());

    // A queue that is made during a burst gets it.
    app.config(&(receiver.queue("q", "") + &receiver.queue("new", "").replace("['new']", "['q']")));
    app.cli("apply").ok();
    let id = call(&app, "6", "1h");
    app.await_states("new", "pending 1");
    eventually_eq(waiting, id.as_str());
    app.cli(&format!("messages run --queue q {id} --reason test")).ok();
    receiver.await_count(2);
    assert_eq!(receiver.bodies(), ["0", "6"]);
}

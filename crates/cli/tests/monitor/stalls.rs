//! Queues whose messages are not getting through. Minutes pass by moving the stored times back.

use serde_json::Value;

use crate::support::{
    api::{Answer, Api},
    *,
};

const OLD: &str = "created_at => now() - interval '1 hour'";
const HOURLY: &str = "retry = { min_backoff = '1h', max_backoff = '1h' }";

/// Fails a message that says `fail`, and never answers one that says `hang`.
fn receiver() -> Receiver {
    Receiver::new(|arrival| match &*arrival.body {
        "hang" => Reply::never(),
        "fail, then hang" if arrival.repeats > 0 => Reply::never(),
        body => Reply::failing_if(body.starts_with("fail")),
    })
}

/// Makes it seem that everything has been as it is now for five minutes.
fn five_minutes_pass(app: &App) {
    app.sql(
        "select sendoff.take_lock('samples'), sendoff.sample(now() + interval '1 minute', sendoff.version());
        update sendoff.samples set at = at - interval '6 minutes';
        update sendoff.parked set first_attempt = first_attempt - 300e6",
    );
}

/// Each stalled queue with its cause, once everything that reports them is seen to agree.
fn stalled(app: &App, api: &Api) -> Vec<String> {
    let listed = |queues: &Value| -> Vec<String> {
        let cause = |it: &Value| {
            Some(format!("{} {}", it["name"].as_str()?, it["stall"]["cause"].as_str()?))
        };
        queues.as_array().unwrap().iter().filter_map(cause).collect()
    };
    let stalled = listed(&app.json("status")["queues"]);
    assert_eq!(listed(&api.get("status")["queues"]), stalled);
    assert_eq!(listed(&api.get("overview")["queues"]), stalled);
    assert_eq!(api.get("attention")["stalled"].as_array().unwrap().len(), stalled.len());
    assert_eq!(app.cli("status").ok().stdout.matches(" is stalled: ").count(), stalled.len());
    let page = api.page("/");
    assert_eq!(page.matches(" is stalled:").count(), stalled.len());
    assert!(stalled.is_empty() || !page.contains("Nothing needs attention"));
    stalled
}

fn oldest_waits(api: &Api) -> Vec<i64> {
    let hours =
        |queue: &Value| (queue["oldest_wait_seconds"].as_f64().unwrap_or(0.0) / 3600.0) as i64;
    api.get("overview")["queues"].as_array().unwrap().iter().map(hours).collect()
}

#[test]
fn a_receiver_that_never_answers_stalls_its_queue_once_the_timeout_has_passed() {
    let receiver = receiver();
    let queues = [("patient", "1h"), ("silent", "2m"), ("timed-out", "100ms")];
    let queues =
        queues.map(|(name, limit)| receiver.queue(name, &format!("timeout = '{limit}'\n{HOURLY}")));
    let app = App::with(&queues.concat());
    let api = app.listen();
    for (queue, state) in
        [("patient", "in_flight 1"), ("silent", "in_flight 1"), ("timed-out", "retrying 1")]
    {
        app.enqueue_with(queue, "", "hang", OLD);
        app.await_states(queue, state);
    }
    // The messages are old, as after a replay, but their queues have only just got them.
    assert_eq!(stalled(&app, &api), [""; 0]);
    assert_eq!(oldest_waits(&api), [1, 1, 1]);
    assert!(api.page("/").contains("<h3>Oldest wait</h3><output></output><p><b>1h"));

    five_minutes_pass(&app);
    assert_eq!(stalled(&app, &api), ["silent no_progress", "timed-out retrying"]);
    let metrics = || Answer::get(&api.address, "/metrics").text;
    eventually("it is a metric", || {
        metrics().contains("sendoff_queue_stalled{queue=\"silent\"} 1")
    });
}

#[test]
fn a_message_that_keeps_retrying_or_is_blocked_is_a_stall_though_others_get_through() {
    let receiver = receiver();
    let queues =
        [receiver.queue("held", "retry.max_attempts = 1"), receiver.queue("tries", HOURLY)];
    let app = App::with(&queues.concat());
    let api = app.listen();
    let failing = ["held", "tries"].map(|queue| app.enqueue(queue, "k", "fail"));
    app.await_states("held", "dead 1");
    app.await_states("tries", "retrying 1");
    five_minutes_pass(&app);
    app.enqueue_with("held", "k", "behind", OLD);
    ["held", "tries"].into_iter().for_each(|queue| _ = app.enqueue(queue, "other", "fine"));
    app.await_states("held", "blocked 1, dead 1, delivered 1");
    app.await_states("tries", "delivered 1, retrying 1");
    assert_eq!(stalled(&app, &api), ["held blocked", "tries retrying"]);
    assert_eq!(oldest_waits(&api), [1, 0]);

    for (queue, id) in ["held", "tries"].into_iter().zip(failing) {
        app.cli(&format!("messages discard --queue {queue} --reason r {id}")).ok();
    }
    app.await_states("held", "delivered 2, discarded 1");
    assert_eq!(stalled(&app, &api), [""; 0]);
    assert!(api.page("/").contains("Nothing needs attention"));
}

#[test]
fn a_retry_that_is_in_flight_is_still_a_stall() {
    let receiver = receiver();
    let app = App::with(&receiver.queue("q", "timeout = '1h'\nretry.min_backoff = '10ms'"));
    let api = app.listen();
    app.enqueue("q", "", "fail, then hang");
    receiver.await_count(2);
    five_minutes_pass(&app);
    assert_eq!(
        (app.states("q"), stalled(&app, &api)),
        ("in_flight 1".into(), vec!["q retrying".into()])
    );
}

#[test]
fn waiting_for_a_pause_a_rate_or_a_timer_is_no_stall() {
    let receiver = receiver();
    let queues = [("paused", ""), ("slow", "rate = '1/h'"), ("tenant", ""), ("timer", "")];
    let app = App::with(&queues.map(|(name, settings)| receiver.queue(name, settings)).concat());
    let api = app.listen();
    app.cli("queues pause paused").ok();
    app.cli("queues pause tenant --tenant acme").ok();
    ["paused", "slow", "slow"]
        .into_iter()
        .for_each(|queue| _ = app.enqueue_with(queue, "", "fine", OLD));
    app.enqueue_with("tenant", "", "fine", &format!("{OLD}, tenant => 'acme'"));
    app.enqueue_with(
        "timer",
        "",
        "fine",
        &format!("{OLD}, available_at => now() + interval '1 day'"),
    );
    app.await_states("slow", "delivered 1, pending 1");
    app.await_states("tenant", "pending 1");
    app.await_states("timer", "scheduled 1");

    five_minutes_pass(&app);
    assert_eq!(stalled(&app, &api), [""; 0]);
    assert_eq!(oldest_waits(&api), [1, 1, 1, 0]);
}

#[test]
fn a_pulled_queue_is_stalled_without_workers_and_not_by_a_long_job() {
    let queue = |name| {
        format!("[queues.{name}]\ntopics = ['{name}']\npull = {{}}\nretry.min_backoff = '10ms'\n")
    };
    let app = App::with(&["absent", "long"].map(queue).concat());
    let api = app.listen();
    for queue in ["absent", "long", "long"] {
        app.enqueue_with(queue, "k", "job", OLD);
    }
    assert!(api.settle(&api.claim("long", 1)[0], "retry"));
    assert!(api.extend(&api.claim("long", 1)[0], "1h"));
    app.await_states("absent", "pending 1");
    app.await_states("long", "blocked 1, in_flight 1");
    let said = "absent is waiting for a worker to ask for its messages.";
    assert!(app.cli("status").ok().stdout.contains(said));

    five_minutes_pass(&app);
    app.sql("update sendoff.offers set began_at = began_at - 300e6");
    assert_eq!(stalled(&app, &api), ["absent no_worker"]);
    assert_eq!(api.get("attention")["blocked"]["items"], serde_json::json!([]));
    api.claim("absent", 1);
    assert_eq!(stalled(&app, &api), [""; 0]);
}

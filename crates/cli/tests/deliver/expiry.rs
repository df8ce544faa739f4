//! Messages whose time runs out.

use serde_json::json;

use crate::support::{api::*, *};

const PAGE: &str = include_str!("../../../../docs/expiry.md");
/// A short lease makes heartbeats, and so expiry, quick.
const QUICK: &str = "lease = '3s'\n";
const PAST: &str = "expires_at => now()";
const PICKY: &str = "http.dead_on = [422]\nretry = { min_backoff = '1h', max_backoff = '1h' }";

/// Answers with the status that the body names, or else 200.
fn picky() -> Receiver {
    Receiver::new(|arrival| Reply::status(arrival.body.parse().unwrap_or(200)))
}

/// Moves the clock on for every message and timer, so that no test races a real one.
pub(crate) fn let_pass(app: &App, time: &str) {
    app.sql(&format!(
        "lock table sendoff.expiry_timers in exclusive mode;
        update sendoff.log set created_at = created_at - interval '{time}', expires_at = expires_at - interval '{time}';
        update sendoff.expiry_timers set at = at - interval '{time}'"
    ));
}

pub(crate) fn in_hours(hours: u32) -> String {
    format!("expires_at => now() + interval '{hours} hours'")
}

#[test]
fn the_recipe_runs() {
    let receiver = Receiver::ok();
    let config =
        examples(PAGE, "toml").concat().replace("https://sms.internal/send", &receiver.url);
    let app = App::with(&config);
    app.cli("apply").ok();
    app.sql(&examples(PAGE, "sql").concat());
    let [enqueue, operate] = examples(PAGE, "sh")[..] else { panic!("there are not two examples") };
    let shell = |script| {
        let mut shell = without_settings("sh");
        shell.args(["-exc", &format!("sendoff() {{ \"$0\" \"$@\"; }}\n{script}")]).arg(binary());
        Process::spawn(shell.current_dir(app.dir()).env("DATABASE_URL", &app.url)).wait().ok()
    };
    shell(enqueue);
    let_pass(&app, "6 minutes");
    let _relay = app.serve();
    app.await_states("sms", "expired 2");
    assert_eq!(receiver.count(), 0);
    shell(operate);
    app.await_states("sms", "delivered 2, expired 2");
}

#[test]
fn a_message_expires_wherever_it_waits_and_its_key_goes_on() {
    let receiver = picky();
    let app =
        App::with(&[QUICK, &receiver.queue("q", PICKY), &receiver.queue("paused", "")].concat());
    let (api, hour) = (app.listen(), in_hours(1));
    app.cli("queues pause paused").ok();
    app.enqueue_with("q", "retried", "409", &hour);
    app.enqueue("q", "retried", "after the retry");
    app.enqueue_with("q", "stuck", "422", &hour);
    let blocked = app.enqueue_with("q", "stuck", "behind the dead", &hour);
    app.enqueue_with("q", "stuck", "has longer", &in_hours(3));
    app.enqueue_with("q", "timed", "tomorrow", &format!("{hour}, available_at => now() + '1 day'"));
    app.enqueue("q", "timed", "after the timer");
    app.enqueue_with("q", "", "in time", &hour);
    app.enqueue_with("q", "", "late", PAST);
    app.sql(
        "select count(*) from sendoff.enqueue_many('{paused}', array_fill('1'::text, array[3000]), expires_ats =>
            array(select case when n % 6 > 0 then now() + n * interval '1s' + '1 minute' end from generate_series(1, 3000) n))",
    );
    app.await_states("q", "blocked 4, dead 1, delivered 1, expired 1, retrying 1, scheduled 1");
    app.await_states("paused", "pending 3000");

    let_pass(&app, "2 hours");
    app.await_states("q", "blocked 1, dead 1, delivered 3, expired 4");
    app.await_states("paused", "expired 2500, pending 500");
    let mut bodies = receiver.bodies();
    bodies.sort();
    assert_eq!(bodies, ["409", "422", "after the retry", "after the timer", "in time"]);
    let_pass(&app, "2 hours");
    app.await_states("q", "dead 1, delivered 3, expired 5");
    eventually_eq(|| app.number("select count(*) from sendoff.expiry_timers"), 0);

    let shown = api.get(&format!("messages/{blocked}"));
    assert!(shown["expires_at"].is_string() && shown["queues"][0]["state"] == "expired", "{shown}");
    let listed = app.json("messages list --queue q --state expired");
    assert_eq!(listed["messages"].as_array().unwrap().len(), 5);
    assert_eq!(api.get("status")["queues"][0]["expired"], 2500);
    let signed = format!("HTTP/1.0\r\nauthorization: Bearer {OPERATOR}\r\n\r\n");
    let page = Answer::read(api.open(&format!("GET /message?id={blocked} {signed}"))).text;
    assert!(page.contains("<dt>Expires</dt>") && page.contains("its time ran out"), "{page}");
    let metrics = Answer::get(&api.address, "/metrics").text;
    assert!(metrics.contains("sendoff_expired_total{queue=\"paused\"} 2500"), "{metrics}");
    assert_eq!(app.sql(&format!("select sendoff.cancel('{blocked}')")), "too_late");
}

#[test]
fn a_flood_that_has_spilled_expires_and_so_does_what_a_resize_has_moved() {
    let receiver = picky();
    let config = |lanes| {
        [QUICK, &receiver.queue("q", &format!("lanes = {lanes}\nexpire_after = '1h'"))].concat()
    };
    let app = App::with(&config(1));
    app.cli("apply").ok();
    app.sql(
        "select sendoff.set_tenant('q', 'flood', paused => true);
        select count(*) from sendoff.enqueue_many('{q}', array_fill('1'::text, array[40000]), tenants => '{flood}')",
    );
    app.enqueue("q", "", "quiet");
    let _relay = app.serve();
    app.await_states("q", "delivered 1, pending 40000");
    app.config(&config(2));
    app.cli("apply").ok();
    eventually_eq(|| app.number("select count(*) from sendoff.lanes where stage = 'retired'"), 1);
    assert!(app.number("select count(*) from sendoff.chunks where key < 0") > 0);
    let_pass(&app, "2 hours");
    app.await_states("q", "delivered 1, expired 40000");
}

#[test]
fn expire_after_applies_to_the_backlog_and_counts_from_the_due_time() {
    let receiver = picky();
    let config = |more: &str| [QUICK, &receiver.queue("q", &format!("{PICKY}\n{more}"))].concat();
    let app = App::with(&config(""));
    let _relay = app.serve();
    let old = "created_at => now() - interval '2 hours'";
    app.enqueue_with("q", "k", "409", old);
    app.enqueue_with("q", "k", "blocked", old);
    app.enqueue("q", "k", "young");
    let dead = app.enqueue("q", "stuck", "422");
    app.await_states("q", "blocked 2, dead 1, retrying 1");
    let timed =
        app.enqueue_with("q", "stuck", "timed", &format!("{old}, available_at => now() + '1 day'"));
    app.await_states("q", "blocked 3, dead 1, retrying 1");

    app.config(&config("expire_after = '1h'"));
    app.cli("apply").ok();
    app.await_states("q", "blocked 1, dead 1, delivered 1, expired 2");
    assert_eq!(app.sql("select expire_after from sendoff.queues"), "01:00:00");
    let earlier = format!("select sendoff.reschedule('{timed}', now() - interval '2 hours')");
    assert_eq!(app.sql(&earlier), "rescheduled");
    app.await_states("q", "dead 1, delivered 1, expired 3");

    // A replay that is in time is watched again.
    app.cli("queues pause q").ok();
    let_pass(&app, "30 minutes");
    app.sql("delete from sendoff.expiry_timers");
    app.cli(&format!("messages replay --queue q {dead} --reason test")).ok();
    let_pass(&app, "1 hour");
    app.await_states("q", "delivered 1, expired 4");
}

#[test]
fn nothing_is_sent_late_after_a_takeover_and_an_unknown_outcome_stays() {
    let receiver = Receiver::new(|_| Reply::never());
    let queues = [receiver.queue("retry", ""), receiver.queue("hold", "on_unknown = 'hold'")];
    let app = App::with(&[QUICK, &queues.concat()].concat());
    let relay = app.serve();
    let [_, held] = ["retry", "hold"].map(|queue| app.enqueue_with(queue, "k", "a", &in_hours(1)));
    receiver.await_count(2);
    relay.kill();
    let_pass(&app, "2 hours");
    let _relay = app.serve();
    app.await_states("retry", "expired 1");
    app.await_states("hold", "unknown 1");
    assert_eq!(app.sql("select outcome from sendoff.attempts where queue = 'retry'"), "unknown");

    app.cli("queues pause hold").ok();
    app.cli(&format!("messages resolve --queue hold {held} --as retry --reason test")).ok();
    eventually_eq(|| (let_pass(&app, "1 minute"), app.states("hold")).1, "expired 1");
    assert_eq!(receiver.count(), 2);
}

#[test]
fn only_a_copy_is_sent_after_the_expiry() {
    let receiver = picky();
    let settings = format!("{PICKY}\ndead_letter_topic = 'next'");
    let app = App::with(&[receiver.queue("q", &settings), receiver.queue("next", "")].concat());
    let api = app.listen();
    app.cli("queues pause next").ok();
    let at = app.sql("select to_json(now() + '1 hour') #>> '{}'");
    let message = json!({ "topic": "q", "payload": 422, "expires_at": at, "id": "dead" });
    api.call("POST enqueue", message).json(201);
    app.enqueue_with("q", "", "late", PAST);
    app.await_states("q", "dead 1, expired 1");
    app.await_states("next", "pending 1");
    assert_eq!(
        app.sql("select count(*), count(expires_at) from sendoff.log where topic = 'next'"),
        "1|0"
    );

    let_pass(&app, "2 hours");
    app.cli("messages replay --queue q dead --reason test")
        .refused(&["past its expiry", "--as-new"]);
    app.cli("messages replay --queue q --state dead --reason test").refused(&["skipped", "expiry"]);
    app.cli("messages replay --queue q --state expired --as-new --reason test").ok();
    app.await_states("q", "dead 1, delivered 1, expired 1");
    assert_eq!(receiver.bodies(), ["422", "late"]);
    let never = json!({ "topic": "q", "payload": 1, "expires_at": "soon" });
    api.call("POST enqueue", never).refused(400, "expires_at");
}

#[test]
fn retention_archives_an_expired_message_and_keeps_the_expiry_of_one_that_waits() {
    let receiver = Receiver::ok();
    let retention =
        "[retention]\ndelivered = '1ms'\ndiscarded = '1ms'\narchive.folder = 'archive'\n";
    let app = App::alone();
    app.config(&[QUICK, &receiver.queue("q", ""), retention].concat());
    let relay = app.serve();
    app.enqueue_with("q", "", "late", PAST);
    app.enqueue_with(
        "q",
        "",
        "waits",
        &format!("{}, available_at => now() + '1 day'", in_hours(1)),
    );
    app.await_states("q", "expired 1, scheduled 1");
    let stored = "select count(expires_at) filter (where pruned), count(expires_at) filter (where kept) from sendoff.remembered";
    eventually_eq(|| (app.cli("prune"), app.sql(stored)).1, "1|1");
    let_pass(&app, "2 hours");
    app.await_states("q", "expired 2");
    relay.stop();

    app.cli("enqueue archive").refused(&["--state"]);
    app.cli("enqueue archive --state expired --since 1h").ok();
    app.cli("enqueue archive --state expired --since 1h --as-new").ok();
    let _relay = app.serve();
    app.await_states("q", "delivered 1, expired 3");
    assert_eq!(receiver.bodies(), ["late"]);
}

#[test]
fn a_late_tick_expires_by_its_own_time_and_tail_shows_that() {
    let receiver = Receiver::ok();
    let schedule = |name, more| {
        format!(
            "[schedules.{name}]\ncron = '@yearly'\ntopic = 'q'\npayload = '\"{name}\"'\n{more}\n"
        )
    };
    let app = App::with(
        &(receiver.queue("q", "")
            + &schedule("brief", "expire_after = '1ms'")
            + &schedule("lasting", "expire_after = '400d'")),
    );
    app.cli("apply").ok();
    app.sql(
        "update sendoff.stored_schedules
        set next_tick_at = next_tick_at - interval '3 years', due_at = due_at - interval '3 years'",
    );
    let tail = app.start("tail --state expired");
    eventually("it follows", || tail.log().contains("Following"));
    let _relay = app.serve();
    app.await_states("q", "delivered 1, expired 1");
    assert_eq!(receiver.bodies(), ["\"lasting\""]);
    let id = app.sql("select last_message_id from sendoff.schedules where name = 'brief'");
    eventually("it is printed", || tail.stdout().contains(&id));
}

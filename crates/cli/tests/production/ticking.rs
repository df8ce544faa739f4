//! Schedules while relays die, the database's clock moves, and the database is restored.

use jiff::{SignedDuration, Timestamp};
use sendoff_devdb::testing::fresh_database;

use crate::{
    clock::{Offset, with_settable_clock},
    support::{App, Receiver, eventually},
};

fn schedule(name: &str, cron: &str, more: &str) -> String {
    format!("[schedules.{name}]\ncron = '{cron}'\ntopic = 'q'\n{more}\n")
}

/// The ticks of a schedule that have been enqueued, in their order in the log.
fn ticks(app: &App, name: &str) -> Vec<String> {
    let sql = format!(
        "select metadata ->> 'scheduled-for' from sendoff.log where metadata ->> 'schedule' = '{name}' order by position"
    );
    app.sql(&sql).lines().map(String::from).collect()
}

/// The same ticks, as hours and minutes in UTC.
fn times(app: &App, name: &str) -> String {
    Vec::from_iter(ticks(app, name).iter().map(|tick| &tick[11..16])).join(" ")
}

fn set_clock(offset: &Offset, time: &str) {
    offset.set(time.parse::<Timestamp>().unwrap().duration_since(Timestamp::now()).as_secs());
}

#[test]
fn three_relays_that_are_killed_in_turn_give_each_tick_once() {
    let receiver = Receiver::ok();
    // A busy machine can stall all three for so long that a tick counts as missed.
    let each_second = schedule("s", "* * * * * *", "missed = 'all'");
    let app = App::with(&format!("lease = '1s'\n{}{each_second}", receiver.queue("q", "")));
    // The kills then often come in the middle of a tick.
    app.sql(
        "create function slow() returns trigger language plpgsql as 'begin perform pg_sleep(0.5); return null; end';
        create trigger slow after update of last_tick_at on sendoff.stored_schedules for each row execute function slow()",
    );
    let mut relays = vec![app.serve(), app.serve(), app.serve()];
    let ticking = "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'";
    for _ in 0..6 {
        let before = ticks(&app, "s").len();
        eventually("another tick is under way", || {
            ticks(&app, "s").len() > before && app.number(ticking) > 0
        });
        relays.remove(0).kill();
        relays.push(app.serve());
    }
    app.cli("schedules pause s").ok();

    let all: Vec<Timestamp> = ticks(&app, "s").iter().map(|tick| tick.parse().unwrap()).collect();
    assert!(
        all.windows(2).all(|two| two[1].duration_since(two[0]) == SignedDuration::from_secs(1)),
        "{all:?}"
    );
    app.await_states("q", &format!("delivered {}", all.len()));
    assert_eq!(receiver.arrivals().iter().filter(|it| it.repeats == 0).count(), all.len());
}

#[test]
fn summer_time_skips_and_repeats_no_fixed_time() {
    let (_server, app, offset) = with_settable_clock("");
    // The zone, a fixed time, the hours before and after the change, and then both schedules' ticks.
    for (zone, fixed, from, until, of_fixed, of_half_hourly) in [
        (
            "Europe/Berlin",
            "30 2",
            "2030-03-30T23:50Z",
            "2030-03-31T02:10Z",
            "01:00",
            "00:00 00:30 01:00 01:30 02:00",
        ),
        (
            "Australia/Lord_Howe",
            "45 1",
            "2030-04-06T13:50Z",
            "2030-04-06T16:10Z",
            "14:45",
            "14:00 14:30 15:00 15:30 16:00",
        ),
        (
            "Australia/Lord_Howe",
            "15 2",
            "2030-10-05T14:20Z",
            "2030-10-05T16:10Z",
            "15:30",
            "14:30 15:00 15:30 16:00",
        ),
        (
            "Europe/Berlin",
            "30 2",
            "2030-10-26T23:50Z",
            "2030-10-27T02:10Z",
            "00:30",
            "00:00 00:30 01:00 01:30 02:00",
        ),
    ] {
        let (day, more) = (&from[..10], format!("timezone = '{zone}'\nmissed = 'all'"));
        let (one, other) = (format!("fixed-{day}"), format!("half-hourly-{day}"));
        app.config(
            &(schedule(&one, &format!("{fixed} * * *"), &more)
                + &schedule(&other, "*/30 * * * *", &more)),
        );
        set_clock(&offset, from);
        app.cli("apply").ok();
        set_clock(&offset, until);
        app.cli("run-once --budget 1m").ok();
        assert_eq!([times(&app, &one), times(&app, &other)], [of_fixed, of_half_hourly], "{day}");
    }
}

#[test]
fn each_policy_for_missed_ticks_holds_and_a_clock_that_is_set_back_repeats_none() {
    let receiver = Receiver::ok();
    let policies = ["latest", "all", "none"];
    let schedules = policies.map(|it| schedule(it, "0 * * * *", &format!("missed = '{it}'")));
    let (_server, app, offset) =
        with_settable_clock(&(receiver.queue("q", "") + &schedules.concat()));
    let all_times = || policies.map(|name| times(&app, name));
    set_clock(&offset, "2030-01-01T00:30Z");
    app.declare();

    set_clock(&offset, "2030-01-01T03:30Z");
    let _relay = app.serve();
    receiver.await_count(4);
    assert_eq!(all_times(), ["03:00", "01:00 02:00 03:00", ""]);

    // The relay is running as this tick comes, so it is not missed.
    set_clock(&offset, "2030-01-01T03:59:58Z");
    receiver.await_count(7);
    assert_eq!(all_times(), ["03:00 04:00", "01:00 02:00 03:00 04:00", "04:00"]);

    set_clock(&offset, "2030-01-01T03:59:59Z");
    eventually("the hour has come again", || {
        app.sql("select now() > '2030-01-01 04:00:00.5Z'") == "t"
    });
    app.cli("run-once --budget 5m").ok();
    assert_eq!(all_times(), ["03:00 04:00", "01:00 02:00 03:00 04:00", "04:00"]);
}

#[test]
fn a_restored_dump_pauses_a_hold_queue_that_a_due_tick_would_reach() {
    let receiver = Receiver::ok();
    let mut app = App::with(
        &(receiver.queue("q", "on_unknown = 'hold'") + &schedule("s", "* * * * * *", "")),
    );
    app.cli("apply").ok();
    app.dump(&[]);
    app.move_to(fresh_database());
    app.restore(&app.url, &[]).ok();
    eventually("a tick is due", || {
        app.sql("select next_tick_at < now() from sendoff.schedules") == "t"
    });
    app.cli("run-once --budget 5m").ok();
    assert_eq!(app.sql("select paused from sendoff.queues"), "t");
    assert!(!ticks(&app, "s").is_empty() && receiver.count() == 0);
}

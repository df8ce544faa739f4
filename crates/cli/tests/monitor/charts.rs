//! The history keeps its peaks, and its rates are true from the start.

use std::{io::Write, net::TcpStream};

use serde_json::Value;
use tempfile::TempDir;

use crate::{
    page,
    support::{
        api::{Answer, Api, request},
        *,
    },
};

/// The highest value of a field in a history.
fn peak(api: &Api, query: &str, field: &str) -> f64 {
    let history = api.get(&format!("history?{query}"));
    let points = history["points"].as_array().unwrap().iter();
    points.filter_map(|point| point[field].as_f64()).fold(0.0, f64::max)
}

#[test]
fn a_peak_survives_longer_steps_and_thinning() {
    let app = App::with(&Receiver::ok().queue("q", ""));
    app.declare();
    // Each burst lasts from 21:10 to 23:00 past an hour, and is largest at its second sample.
    app.sql(
        "do $$ declare hours integer; start timestamptz; burst record; sent bigint := 0; begin
            foreach hours in array '{60, 5}'::integer[] loop
                start := date_bin('1 hour', now(), 'epoch') - hours * interval '1 hour' + interval '21 minutes 10 seconds';
                for burst in select * from (values (0, 41, 0), (10, 284 + hours, 0), (20, 3, 500), (110, 0, 3), (1800, 0, 1)) b (after, depth, sent) loop
                    sent := sent + burst.sent;
                    perform sendoff.store_sample((start + make_interval(secs => burst.after),
                        case when burst.depth > 0 then start end, burst.depth, burst.depth / 40, sent, 0, null, '{}', null, null)::sendoff.samples);
                end loop;
            end loop;
            perform sendoff.store_sample((now() - interval '2 minutes', null, 0, 0, sent, 0, null, '{}', null, null)::sendoff.samples);
        end $$",
    );
    assert_eq!(
        app.number("select count(*) from sendoff.samples where depth > 0"),
        0,
        "they are thinned"
    );

    let api = app.listen();
    let fields = ["depth", "dead", "oldest_wait_seconds", "peak_delivered_per_second"];
    let peaks = |span| fields.map(|field| peak(&api, &format!("span={span}"), field));
    assert_eq!(peaks("hour"), [0.0; 4]);
    assert_eq!(peaks("day"), [289.0, 7.0, 100.0, 50.0]);
    assert_eq!(peaks("week"), [344.0, 8.0, 100.0, 50.0]);
    for span in ["day", "week"] {
        assert!(
            api.page(&format!("/?span={span}")).contains("|0|289|0|"),
            "only its own step has it"
        );
    }
}

#[test]
fn a_backlog_that_grew_with_no_relay_is_in_the_history() {
    let receiver = Receiver::ok();
    let app = App::with(
        &[receiver.queue("q", ""), receiver.queue("r", "").replace("['r']", "['r*']")].concat(),
    );
    app.declare();
    // The relay stopped 20 minutes ago, and since then a message has come every 3 seconds.
    app.sql(
        "select setval('sendoff.sampled', sendoff.micros(sendoff.tick(now() - interval '20 minutes')));
        update sendoff.rounds set sorted_at = sorted_at - interval '21 minutes';
        select sendoff.enqueue(case when n <= 289 then 'q' when n <= 300 then 'r.1' else 'nobody' end, '1',
            created_at => now() - interval '18 minutes' + n * interval '3 seconds') from generate_series(1, 310) n;
        select sendoff.enqueue('q', '1', created_at => now() - interval '19 minutes', available_at => now() + interval '1 day')",
    );
    app.enqueue("r.2", "", "just before the relay");
    let api = app.listen();
    app.await_states("q", "delivered 289, scheduled 1");
    for span in ["hour", "day", "week"] {
        eventually_eq(|| peak(&api, &format!("span={span}"), "depth"), 301.0);
        assert_eq!(
            ["q", "r"].map(|it| peak(&api, &format!("span={span}&queue={it}"), "depth")),
            [289.0, 12.0]
        );
    }
    let points = api.get("history?queue=q")["points"].take();
    let ten_minutes_ago = &points[299];
    assert!((140..170).contains(&ten_minutes_ago["depth"].as_i64().unwrap()), "{ten_minutes_ago}");
    assert!(
        (440.0..500.0).contains(&ten_minutes_ago["oldest_wait_seconds"].as_f64().unwrap()),
        "{ten_minutes_ago}"
    );
}

#[test]
fn a_relay_that_stops_leaves_no_backlog_in_the_history_that_it_has_delivered() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    let relay = app.serve();
    app.enqueue_numbers("q", "null", 0..7);
    app.await_states("q", "delivered 7");
    relay.stop();
    assert_eq!(app.sql("select depth, delivered from sendoff.sample_at(0, 'infinity')"), "0|7");
}

#[test]
fn the_demo_counts_each_message_once_and_is_charted_from_the_start() {
    let dir = TempDir::new().unwrap();
    let dev = Process::spawn(sendoff(dir.path()).args(["dev", "--demo"]));
    let shown = || dev.stdout().matches("  delivered  ").count() as i64;
    eventually("it has delivered", || shown() > 0);
    let stdout = dev.stdout();
    let after = |text| stdout.split_once(text).unwrap().1.lines().next().unwrap();
    let (address, token) = after("The console: http://").split_once("/login#token=").unwrap();
    let session = Session::open(after("DATABASE_URL="));
    let delivered = || session.number("select sum(delivered) from sendoff.backlog");
    eventually("it has recorded that", || delivered() > 0);

    let before = delivered();
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(request(token, "GET overview", "", "").as_bytes()).unwrap();
    let overview: Value = Answer::read(stream).json(200);
    let age = session
        .number("select ceil(date_part('epoch', now() - min(created_at))) from sendoff.queues");
    let seconds = overview["recent_seconds"].as_f64().unwrap();
    let counted =
        (overview["recent"]["delivered_per_second"].as_f64().unwrap() * seconds).round() as i64;
    assert!((before..=delivered()).contains(&counted) && seconds <= age as f64, "{overview}");
    eventually("each was printed", || shown() >= counted);
    let page = page(address, token, "/");
    assert!(page.matches("None in the last").count() <= 1, "only the depth can be none: {page}");

    // Once there is a file, the demo's queue no longer takes other topics.
    std::fs::write(dir.path().join("sendoff.toml"), "").unwrap();
    eventually("it sees the file", || dev.log().contains("reloaded"));
    assert_eq!(session.sql("select topics from sendoff.queues"), "{demo.*}");
    dev.stop();
}

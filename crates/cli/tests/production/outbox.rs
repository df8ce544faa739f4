//! The steps of `docs/from-an-outbox-table.md`, while producers write.

use std::collections::BTreeMap;

use crate::{
    checks::assert_once_each,
    scale::await_drained,
    support::{App, Gate, Receiver, Session, eventually},
    traffic::Traffic,
};

#[test]
fn a_polled_outbox_moves_with_nothing_lost_repeated_or_reordered() {
    let blocks = crate::examples(include_str!("../../../../docs/from-an-outbox-table.md"), "sql");
    let [table, functions, move_a_page, switch, remove] = blocks[..] else { panic!("{blocks:?}") };
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    app.sql(table);

    // A rolling deploy: once it begins, either version of the application may write any message.
    let (deploying, deployed) = (Gate::default(), Gate::default());
    let phases = (deploying.clone(), deployed.clone());
    let traffic = Traffic::writing(&app, 8, move |session: &Session, key: &str, body: &str| {
        if phases.1.is_open() || phases.0.is_open() && fastrand::bool() {
            session.enqueue("q", key, body);
        } else {
            let payload = body.parse::<u32>().map_or("null".into(), |count| count.to_string());
            session.sql(&format!(
                "insert into outbox (topic, key, payload) values ('q', '{key}', '{payload}')"
            ));
        }
    });
    let _relay = app.serve();
    app.sql(functions);

    let mut sent = BTreeMap::<String, Vec<usize>>::new();
    let poll = "with page as (
            update outbox set sent_at = now()
            where id in (select id from outbox where sent_at is null order by id limit 10) returning *)
        select key, payload from page order by id";
    let mut polled = 0;
    eventually("the old poller has done some work", || {
        for (key, count) in app.sql(poll).lines().map(|row| row.split_once('|').unwrap()) {
            sent.entry(key.into()).or_default().push(count.parse().unwrap());
            polled += 1;
        }
        polled >= 100
    });
    let backlog = || {
        let unsent = "select count(*) from outbox where sent_at is null";
        eventually("a backlog builds up", || app.number(unsent) >= 300);
    };
    backlog();
    while app.number(move_a_page) >= 1000 {}
    backlog();
    eventually("the switch gets its lock", || match app.try_sql(switch) {
        Ok(_) => true,
        Err(error) => {
            assert_eq!(error.code().unwrap().code(), "55P03", "{error:?}");
            app.sql("rollback");
            false
        }
    });
    for phase in [deploying, deployed] {
        let written = app.number("select count(*) from sendoff.log");
        receiver.await_count(written as usize + 200);
        phase.open();
    }
    let committed = traffic.stop();
    app.sql(
        "insert into outbox overriding system value select * from outbox order by id limit 1
        on conflict do nothing",
    );
    app.sql(remove);

    await_drained(&app, "q", committed - polled);
    assert_once_each(&receiver.arrivals(), committed - polled);
    for arrival in receiver.arrivals() {
        sent.entry(arrival.key().into()).or_default().push(arrival.number());
    }
    for (key, counts) in sent {
        let last = app.number(&format!("select count from accounts where id = {key}")) as usize;
        assert_eq!(counts, Vec::from_iter(1..=last), "key {key}");
    }
}

//! What the released version wrote is all there after an upgrade.

use sendoff::Schema;

use crate::{
    released::{FOLDER, Shop, schemas},
    support::{Process, eventually_eq},
};

/// What version 1's public views show. Whether a cancelled message is still unrouted is left open.
pub(crate) const VIEWS: &str = "
    select queue, id, topic, ordering_key, state, attempts, created_at, due_at, behind, cause_id, sequence
    from sendoff.messages where id <> 'unrouted-cancelled' order by id;
    select queue, id, number, outcome, ended_at, duration from sendoff.attempts order by id, number;
    select queue, paused, pending, in_flight, scheduled, retrying, blocked, unknown, dead, delivered, discarded,
        cancelled, erased from sendoff.backlog order by queue;
    select name, topics, rate, concurrency, lanes, on_unknown, dead_letter_topic, overrides from sendoff.queues order by name;
    select id, at, actor, action, queue, reason, selected, changed from sendoff.audit_log where at < '2024-02-01' order by id;
    select id from shop.stuck order by id;
    select * from shop.inbox";

/// These arrive once each, and those of one line in its order.
const OWED: [&[&str]; 8] = [
    // Its relay was killed, and this queue's policy is to try again.
    &["claimed", "unsorted-1", "unsorted-2"],
    &["dead", "behind-dead-1", "behind-dead-2", "behind-dead-3"],
    &["dead-replay-queued"],
    &["kept-dead"],
    &["pending-1", "pending-2"],
    &["dead-with-follow-up"],
    &["unsorted-hold"],
    &["task-unsorted"],
];

/// And these, once an operator has stepped in or a queue takes them.
const HELD_BACK: [&[&str]; 8] = [
    &["retrying", "behind-retrying"],
    &["scheduled", "behind-scheduled"],
    &["kept-scheduled"],
    &["rescheduled"],
    &["behind-unknown"],
    &["task-scheduled"],
    &["kept-unrouted", "unrouted", "unrouted-last"],
    &["pruned-1", "pruned-2"],
];

const TASKS: &str = "projects/shop/locations/here/queues/mail";

impl Shop {
    /// Waits until these are all the undelivered messages, which are known by their payloads.
    #[track_caller]
    fn await_undelivered(&self, expected: &str) {
        let all = "select string_agg(name || ' ' || state, ', ' order by name collate \"C\")
            from sendoff.messages m join sendoff.log on m.id = coalesce(given_id, generated_id::text),
                convert_from(payload, 'UTF8') name
            where name <> 'unrouted-cancelled'";
        eventually_eq(|| self.sql(all), expected);
    }

    #[track_caller]
    fn assert_received(&self, lines: &[&[&str]]) {
        let bodies = self.receiver.bodies();
        for line in lines {
            assert_eq!(
                Vec::from_iter(bodies.iter().filter(|body| line.contains(&body.as_str()))),
                *line
            );
        }
        assert_eq!(bodies.len(), lines.concat().len(), "{bodies:?}");
    }
}

#[test]
fn nothing_is_lost_or_sent_twice() {
    for schema in schemas() {
        let shop = Shop::released(&schema);
        let before = shop.sql(VIEWS);
        shop.upgrade();
        assert_eq!(shop.sql(VIEWS), before);

        // This role owns nothing, and had its grants under version 1.
        let as_relay = |command| {
            let mut command = shop.command(&[command]);
            command.env("DATABASE_URL", shop.url_of("relay"));
            command
        };
        Process::spawn(&mut as_relay("check")).wait().ok();
        let relay = Process::relay(&mut as_relay("serve"));
        shop.cli("messages replay --queue main --reason mended dead kept-dead").ok();
        shop.cli("queues resume paused").ok();
        shop.await_undelivered(
            "behind-retrying blocked, behind-scheduled blocked, behind-unknown blocked, claimed-hold unknown, \
            dead-with-follow-up dead, kept-scheduled scheduled, kept-unrouted unrouted, rescheduled scheduled, \
            retrying retrying, scheduled scheduled, task-scheduled scheduled, unknown unknown, unrouted unrouted, \
            unrouted-last unrouted",
        );
        shop.assert_received(&OWED);

        relay.stop();
        let config = std::fs::read_to_string(shop.dir().join("sendoff.toml")).unwrap();
        shop.config(&(config + &shop.receiver.queue("later", "")));
        let _relay = Process::relay(&mut as_relay("serve"));
        shop.cli("messages run --queue main --reason now --state scheduled,retrying").ok();
        shop.cli(&format!("messages run --queue {TASKS} --reason now --state scheduled")).ok();
        shop.cli("messages resolve --as delivered --queue hold --reason seen unknown claimed-hold")
            .ok();
        shop.run(&["enqueue", &format!("{FOLDER}/archive")]).ok();
        shop.await_undelivered("dead-with-follow-up dead");
        shop.assert_received(&[OWED, HELD_BACK].concat());
    }
}

#[test]
fn the_history_is_packed_and_gives_the_same_answers() {
    let answers = include_str!("../../../postgres/tests/retention/packed_answers.sql");
    let shop = Shop::released(&Schema::default());
    shop.upgrade();
    shop.sql(
        "create table shop.moments as select distinct committed_at as at from sendoff.checkpoints",
    );
    let answers = answers.replace("from moments", "from shop.moments");
    let rows = || {
        ["rounds", "batches", "checkpoints"]
            .map(|it| shop.number(&format!("select count(*) from sendoff.{it}")))
    };
    let (before, rows_before) = (shop.sql(&answers), rows());

    shop.sql("do $$ begin while not (sendoff.pack_page(true, 5)).done loop end loop; end $$");
    assert_eq!(shop.sql(&answers), before);
    assert!(rows().iter().zip(rows_before).all(|(&after, before)| after < before), "{:?}", rows());
    let untimed = "select count(*) > 0, count(duration), count(status) from sendoff.attempts
        where outcome = 'delivered' and sequence not in (select sequence from sendoff.outcomes)";
    assert_eq!(shop.sql(untimed), "t|0|0");
}

#[test]
fn keys_markers_limits_and_grants_still_hold() {
    let shop = Shop::released(&Schema::default());
    shop.upgrade();

    let producer = shop.session_of("producer");
    let refusal = |sql: &str| producer.refusal(sql).code().code().to_owned();
    assert_eq!(
        producer.enqueue_with("main", "", "pruned-1", "idempotency_key => 'once'"),
        "pruned-1"
    );
    assert_eq!(refusal("select sendoff.enqueue('main', '1', id => 'pruned-1')"), "SD017");
    let task = |id| {
        format!("select sendoff.create_task('{TASKS}', '{}', task_id => '{id}')", shop.receiver.url)
    };
    assert_eq!(refusal(&task("task-scheduled")), "SD052");
    producer.sql(&task("another"));
    assert_eq!(producer.sql("select sendoff.cancel('kept-scheduled')"), "cancelled");
    assert_eq!(producer.sql("select sendoff.cancel('delivered-hold')"), "too_late");
    producer.sql(
        "select sendoff.enqueue_bytes('main', repeat('x', 4194304)::bytea, repeat('k', 1000))",
    );
    assert_eq!(
        refusal("select sendoff.enqueue_bytes('main', repeat('x', 4194305)::bytea)"),
        "SD004"
    );
    assert_eq!(refusal("select from sendoff.messages"), "42501");

    let answers = "select sendoff.inbox_accept('accounts', 'applied', '2023-12-01'),
        sendoff.inbox_accept('accounts', 'late', '2023-12-01', ordering_key => 'ann', sequence => 29),
        sendoff.inbox_accept('accounts', 'ancient', '2023-01-01'), sendoff.inbox_accept('accounts', 'next', now())";
    assert_eq!(shop.session_of("consumer").sql(answers), "duplicate|stale|too_old|new");

    let reader = shop.session_of("reader");
    for view in ["queues", "backlog", "messages", "attempts", "audit_log"] {
        assert_ne!(reader.sql(&format!("select * from sendoff.{view}")), "");
    }

    let by_hand = shop.session_of("by_hand");
    by_hand.sql("select sendoff.enqueue_bytes('main', 'bytes')");
    assert_eq!(by_hand.refusal("select sendoff.cancel('scheduled')").code().code(), "42501");
}

#[test]
fn only_those_who_could_read_payloads_get_the_new_tables_that_hold_content() {
    let shop = Shop::released(&Schema::default());
    shop.sql("grant select on sendoff.lanes to by_hand");
    shop.upgrade();

    let (relay, by_hand) = (shop.session_of("relay"), shop.session_of("by_hand"));
    by_hand.sql("table sendoff.expiry_timers");
    for table in ["kept_replies", "replies", "stored_schedules", "settlements"] {
        let read = format!("table sendoff.{table}");
        relay.sql(&read);
        assert_eq!(by_hand.refusal(&read).code().code(), "42501", "{table}");
    }
}

#[test]
fn what_users_built_on_the_functions_without_a_tenant_still_works() {
    let shop = Shop::released(&Schema::default());
    shop.sql(
        "create view shop.sends as select sendoff.enqueue('new', '1'::jsonb, metadata => '{}'::jsonb) a,
            sendoff.enqueue('new', '2'::json) b, sendoff.enqueue_bytes('new', '3') c,
            (select id from sendoff.enqueue_many('{new}', array['4'])) d;
        create function shop.send() returns text return sendoff.enqueue('new', '5', 'key');
        create function shop.accept() returns text return sendoff.inbox_accept('accounts', 7, now());
        grant usage on schema shop to producer, consumer; grant select on shop.sends to producer",
    );
    shop.upgrade();

    shop.session_of("producer").sql(
        "table shop.sends; select shop.send();
        select sendoff.enqueue('new', '6', null, null, null, null, null, null, 1, null, null, null);
        select sendoff.enqueue(payload => '7', topic => 'new', tenant => 'acme');
        select sendoff.enqueue_many('{new}', array['8'], tenants => '{acme}')",
    );
    let by_hand = shop.session_of("by_hand");
    by_hand.sql("select sendoff.enqueue_bytes('new', '9', tenant => 'acme')");
    assert_eq!(by_hand.refusal("select sendoff.enqueue('new', '0')").code().code(), "42501");
    let sent =
        "select string_agg(concat(convert_from(payload, 'UTF8'), tenant), ' ' order by payload)
        from sendoff.log where topic = 'new'";
    assert_eq!(shop.sql(sent), "1 2 3 4 5 6 7acme 8acme 9acme");
    let twice =
        "select shop.accept(), sendoff.inbox_accept('accounts', 7, now(), tenant => 'acme')";
    assert_eq!(shop.session_of("consumer").sql(twice), "new|duplicate");
}

#[test]
fn a_dump_of_version_1_is_known_for_a_copy_when_it_is_upgraded() {
    // A restore writes all of a table's rows in one transaction.
    let rewritten = "update sendoff.rounds set nonce = nonce";
    let paused = "select count(*) > 0 from sendoff.queues where pause_reason like '%copy%'";
    for restored in [false, true] {
        let shop = Shop::released(&Schema::default());
        restored.then(|| shop.sql(rewritten));
        shop.upgrade();
        assert_eq!(shop.sql(paused) == "t", restored);

        // No relay has sorted anything here yet.
        let app = crate::released::version_1();
        app.sql(
            r#"select sendoff.put_queues(1, '[{"name": "q", "topics": ["q"],
                "policy": {"lanes": 1, "ordering": "key", "on_unknown": "hold"}}]', '[]', '[]');
            select sendoff.enqueue('q', '1')"#,
        );
        restored.then(|| app.sql(rewritten));
        app.cli("migrate").ok();
        assert_eq!(app.sql(paused) == "t", restored);
    }
}

#[test]
fn a_backup_that_was_restored_over_a_newer_schema_is_refused_with_the_remedy() {
    let app = crate::released::version_1();
    app.sql("create table sendoff.locks (name text)");
    app.cli("migrate").refused(&["not wholly at version 1", "Drop the schema"]);
}

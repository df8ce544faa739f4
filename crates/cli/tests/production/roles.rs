//! Roles with few privileges, and settings that Sendoff did not choose.

use sendoff_devdb::testing::{self, PgBouncer};

use crate::{
    checks::assert_key_order,
    site::{LISTENERS, as_role},
    support::{App, Receiver, Reply, Session, eventually, eventually_eq},
};

#[test]
fn serializable_can_be_the_default_isolation() {
    let url = testing::fresh_database();
    let name = url.rsplit('/').next().unwrap();
    let setting = format!("alter database {name} set default_transaction_isolation = serializable");
    Session::open(&url).sql(&setting);
    let receiver = Receiver::new(|a| Reply::failing_if(a.number() % 50 == 0 && a.repeats == 0));
    let app = App::at(url).migrated();
    app.config(&receiver.queue("q", "lanes = 4\nretry.min_backoff = '10ms'"));
    let relays = [app.serve(), app.serve()];

    // Overlapping producers must not abort each other.
    let producers = [app.connect(), app.connect()];
    for turn in 0..25 {
        for (nth, session) in producers.iter().enumerate() {
            let first = turn * 20 + nth * 10;
            session.sql("begin");
            session.enqueue_numbers("q", &format!("n % 5 + 5 * {nth}"), first..first + 10);
        }
        producers.iter().for_each(|session| _ = session.sql("commit"));
    }
    app.await_states("q", "delivered 500");
    assert_key_order(&receiver.arrivals(), 500);
    for relay in relays {
        let log = relay.stop().stderr;
        assert!(!log.contains("SQLSTATE"), "{log}");
    }
}

#[test]
fn an_ordinary_role_can_run_two_installations_in_ready_made_schemas() {
    let admin = App::at(testing::fresh_database());
    admin.sql(
        "create role tenant login password 'secret'; alter role tenant set search_path = '';
        create schema north authorization tenant; create schema south authorization tenant",
    );
    let url = as_role(&admin.url, "tenant");
    let install = |schema: &str| {
        let receiver = Receiver::new(|arrival| Reply::failing_if(arrival.repeats == 0));
        let queue = receiver.queue("q", "retry.min_backoff = '10ms'");
        let app = App::at(url.clone());
        app.config(&format!("schema = '{schema}'\nlease = '3s'\n{queue}"));
        let app = app.migrated();
        // The successor has to evict this one, with no more than the role's rights.
        let frozen = app.serve();
        let owned = format!("select count(owner) from {schema}.lanes");
        eventually("it owns everything", || app.number(&owned) == 2);
        frozen.freeze();
        app.sql(&format!("select {schema}.enqueue('q', '\"{schema}\"')"));
        (receiver, [frozen, app.serve()], app)
    };
    let installed = ["north", "south"].map(|s| (s, install(s)));
    for (schema, (receiver, _, app)) in &installed {
        let delivered = format!("select delivered from {schema}.backlog");
        eventually("it is delivered", || app.number(&delivered) == 1);
        assert_eq!(receiver.bodies(), vec![format!("\"{schema}\""); 2]);
    }
    let (_, (_, _, north)) = &installed[0];
    north.write("prune.toml", "schema = 'north'\n[retention]\ndelivered = '0s'");
    let payloads =
        "select (select count(*) from north.log) || ' ' || (select count(*) from south.log)";
    // Other tests' transactions can pin the slot for a while.
    eventually("it is pruned", || {
        north.run(&["prune", "--force", "--config", "prune.toml"]).ok();
        admin.sql(payloads) == "0 1"
    });
    assert_eq!(admin.number("select count(*) from north.history"), 1);
    assert_eq!(admin.sql("select to_regnamespace('sendoff')"), "");
}

/// Functions, an operator and tables that a `search_path` of `traps, pg_catalog` finds first.
const TRAPS: &str = "create schema traps; grant usage on schema traps to public;
    create function traps.clock_timestamp() returns timestamptz language sql as 'select to_timestamp(1 / 0)';
    create function traps.now() returns timestamptz language sql as 'select to_timestamp(1 / 0)';
    create function traps.equal(bigint, bigint) returns boolean language sql as 'select 1 / 0 > 0';
    create operator traps.= (function = traps.equal, leftarg = bigint, rightarg = bigint);
    create table traps.log (); create table traps.lanes (); create table traps.pg_class ()";

const HOSTILE: [&str; 9] = [
    "search_path = traps, pg_catalog",
    "default_transaction_isolation = serializable",
    "statement_timeout = '250ms'",
    "lock_timeout = '1ms'",
    "idle_in_transaction_session_timeout = '1ms'",
    "datestyle = 'German, DMY'",
    "intervalstyle = sql_standard",
    "timezone = 'Pacific/Chatham'",
    "bytea_output = escape",
];

/// Installs, delivers and operates through `url`, as a role that has been given hostile settings.
fn work_despite_settings(admin: &App, role: &str, more: &[&str], url: &str) {
    let database = admin.sql("select current_database()");
    admin.sql(TRAPS);
    let mut settings = Vec::new();
    if admin.sql("select current_setting('transaction_timeout', true)") == "0" {
        settings.push("transaction_timeout = '1s'");
    }
    for setting in settings.into_iter().chain(HOSTILE).chain(more.iter().copied()) {
        admin.sql(&format!("alter role {role} in database {database} set {setting}"));
    }
    let receiver = Receiver::new(|a| Reply::status(if a.repeats == 0 { 422 } else { 200 }));
    admin.config(&receiver.queue("q", "http.dead_on = [422]"));
    admin.run_at(url, "migrate").ok();
    admin.run_at(url, "check").ok();
    let relay = admin.serve_at(url);

    // The first checkpoint waits for a lock, for longer than any of the timeouts.
    admin.sql("set search_path = pg_catalog");
    admin.sql(
        "create function traps.slow() returns trigger language plpgsql
            as 'begin perform pg_advisory_xact_lock(7); return null; end';
        create trigger slow after insert on sendoff.checkpoints execute function traps.slow();
        select pg_advisory_lock(7)",
    );
    admin.enqueue_numbers("q", "'k'", 0..1);
    let waited = "select count(*) from pg_stat_activity where datname = current_database()
        and wait_event = 'advisory' and clock_timestamp() - query_start > '1.2 s'";
    eventually_eq(|| admin.number(waited), 1);
    admin.sql("select pg_advisory_unlock(7)");

    admin.await_states("q", "dead 1");
    admin.run_at(url, "messages list --queue q --state dead --since 1h").ok();
    admin.run_at(url, "messages replay --queue q --state dead --reason mended").ok();
    admin.await_states("q", "delivered 1");
    assert_eq!(admin.run_at(url, "status --json").json()["queues"][0]["delivered"], 1);
    if more.iter().any(|setting| setting.starts_with("idle_session_timeout")) {
        let lasting = format!("{LISTENERS} and state_change < clock_timestamp() - interval '1 s'");
        eventually_eq(|| admin.sql(&lasting).lines().count(), 1);
    }
    let log = relay.stop().stderr;
    assert!(!log.contains("cannot") && !log.contains("SQLSTATE"), "{log}");
}

#[test]
fn a_roles_own_settings_do_not_matter() {
    let admin = App::at(testing::fresh_database());
    admin.sql(
        "create role strict login password 'secret'; create schema sendoff authorization strict",
    );
    let url = as_role(&admin.url, "strict");
    work_despite_settings(&admin, "strict", &["idle_session_timeout = '500ms'"], &url);
}

#[test]
fn a_roles_own_settings_do_not_matter_behind_a_pooler() {
    let admin = App::at(testing::fresh_database());
    let pooler = PgBouncer::start(testing::shared(), "pool_mode = transaction").unwrap();
    work_despite_settings(&admin, "postgres", &[], &pooler.url(&admin.url));
}

#[test]
fn the_documented_grants_are_enough() {
    let admin = App::at(testing::fresh_database());
    let blocks = crate::examples(include_str!("../../../../docs/production.md"), "sql");
    let [as_administrator, as_owner] = blocks[..] else { panic!("{blocks:?}") };
    admin.sql(
        "create role shop login password 'secret'; create role grafana login password 'secret'",
    );
    admin.sql(as_administrator);
    let receiver = Receiver::ok();
    let app = App::at(as_role(&admin.url, "sendoff")).migrated();
    app.config(&receiver.queue("q", ""));
    app.sql(as_owner);
    app.run(&["check"]).ok();

    let _relay = app.serve();
    Session::open(&as_role(&admin.url, "shop")).enqueue("q", "k", "a");
    let reader = Session::open(&as_role(&admin.url, "grafana"));
    eventually_eq(|| reader.number("select delivered from sendoff.backlog"), 1);
}

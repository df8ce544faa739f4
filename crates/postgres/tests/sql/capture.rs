//! Capturing a table.

use serde_json::{Value, json};

use crate::db::Db;

const PLAIN: &str = "";
const PARTITIONED: &str = "partition by hash (id); create table t0 partition of t for values with (modulus 1, remainder 0)";

impl Db {
    async fn with(sql: &str) -> Self {
        let db = Self::new().await;
        db.text(sql).await;
        db
    }

    /// Runs `sql`, and returns a line for each message that it enqueued: its topic, key, tenant and payload.
    async fn changes(&self, sql: &str) -> Vec<String> {
        let before = self.text("select sendoff.drawn()").await;
        self.text(sql).await;
        let sql = format!(
            "select concat_ws(' ', topic, ordering_key, tenant, convert_from(payload, 'UTF8'))
            from sendoff.log where position > {before} order by position"
        );
        self.text(&sql).await.lines().map(String::from).collect()
    }

    /// As `changes`, with no payloads.
    async fn events(&self, sql: &str) -> String {
        let changes = self.changes(sql).await;
        Vec::from_iter(changes.iter().map(|line| line.split_once(" {").unwrap().0)).join(", ")
    }

    /// The payload of the last message that `sql` enqueues.
    async fn payload(&self, sql: &str) -> Value {
        let last = self.changes(sql).await.pop().unwrap();
        serde_json::from_str(&last[last.find('{').unwrap()..]).unwrap()
    }
}

#[tokio::test]
async fn each_change_is_one_message_in_the_writers_transaction() {
    for kind in [PLAIN, PARTITIONED] {
        let db = Db::with(&format!(
            "create table t (id int primary key, v text) {kind}; select sendoff.capture('t', 't')"
        ))
        .await;
        assert_eq!(
            db.events("begin; insert into t values (1); rollback; update t set v = ''").await,
            ""
        );
        let sql = "insert into t values (1, 'a'); update t set v = 'b'; update t set id = 2; delete from t; truncate t";
        let expected = [
            r#"t.inserted 1 {"key":{"id":1},"old":null,"new":{"id":1,"v":"a"}}"#,
            r#"t.updated 1 {"key":{"id":1},"old":{"id":1,"v":"a"},"new":{"id":1,"v":"b"}}"#,
            r#"t.deleted 1 {"key":{"id":1},"old":{"id":1,"v":"b"},"new":null}"#,
            r#"t.inserted 2 {"key":{"id":2},"old":null,"new":{"id":2,"v":"b"}}"#,
            r#"t.deleted 2 {"key":{"id":2},"old":{"id":2,"v":"b"},"new":null}"#,
            r#"t.truncated {"key":null,"old":null,"new":null}"#,
        ];
        assert_eq!(db.changes(sql).await, expected);
        assert_eq!(db.text("select sendoff.uncapture('t'), sendoff.uncapture('t')").await, "t|f");
        assert_eq!(db.events(sql).await, "");
        assert_eq!(db.text("select count(*) from sendoff.captures").await, "0");
    }
}

/// Statements of a few rows and of many take different paths.
#[tokio::test]
async fn the_messages_of_any_statements_rebuild_the_table() {
    let partitioned = "partition by range (id); create table low partition of t for values from (minvalue) to (150);
        create table high (v int, id int not null); alter table t attach partition high default";
    for kind in [PLAIN, partitioned] {
        let db = Db::with(&format!(
            "create table t (id int primary key, v int) {kind};
            insert into t select n, 0 from generate_series(1, 200) n; select sendoff.capture('t', 't', send_existing => true)"
        ))
        .await;
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..40 {
            let (low, count) = (rng.u32(..300), rng.choice([1, 5, 50, 51, 120]).unwrap());
            let (range, high) = (format!("id >= {low} and id < {low} + {count}"), low + count - 1);
            let sql = match rng.u8(..5) {
                0 => format!("delete from t where {range}"),
                1 => format!("update t set v = v + 1 where {range}"),
                2 => format!(
                    "update t set id = id + 60, v = v + 1 where {range} and id + 60 not in (select id from t)"
                ),
                3 => format!(
                    "with d as (delete from t where {range} returning *) insert into t select id, v + 1 from d"
                ),
                _ => format!(
                    "insert into t select generate_series({low}, {high}), 0 on conflict (id) do update set v = t.v + 1"
                ),
            };
            db.text(&sql).await;
        }
        // Each message's old row is the one before's new row, and the last is the table's.
        let faults = "with m as (
                select ordering_key::int as id, p -> 'old' as old, p -> 'new' as new,
                    lag(p -> 'new', 1, 'null') over w as before, lead(position) over w is null as is_last
                from sendoff.log, cast(convert_from(payload, 'UTF8') as jsonb) p window w as (partition by ordering_key order by position))
            select count(*) > 1000, count(*) filter (
                where old is distinct from before or is_last and new <> coalesce(to_jsonb(t), 'null')) from m full join t using (id)";
        assert_eq!(db.text(faults).await, "t|0", "{kind}");
    }
}

#[tokio::test]
async fn options_choose_operations_columns_and_the_tenant() {
    let db = Db::with(
        "create table t (a int, b text, shop text, price int, secret text, primary key (b, a));
        insert into t values (1, 'x', 'acme', 5, 'hunter2')",
    )
    .await;
    let capture = "select sendoff.capture('t', 'p', columns => '{price}', tenant_column => 'shop', send_existing => true)";
    let sent = r#"p.inserted ["x","1"] acme {"key":{"b":"x","a":1},"old":null,"new":{"price":5}}"#;
    assert_eq!(db.changes(capture).await, [sent]);
    assert_eq!(
        db.text("table sendoff.captures").await,
        "public.t|p|{insert,update,delete,truncate}|{price}|shop|f|t|{}"
    );
    assert_eq!(db.events("update t set secret = ''").await, "");
    assert_eq!(db.events("update t set price = 6").await, r#"p.updated ["x","1"] acme"#);
    assert_eq!(
        db.events("update t set shop = null").await,
        r#"p.deleted ["x","1"] acme, p.inserted ["x","1"]"#
    );

    db.text("select sendoff.capture('t', 'p', operations => '{INSERT}')").await;
    assert_eq!(
        db.events("update t set price = 7; update t set a = 2; delete from t; truncate t").await,
        r#"p.inserted ["x","2"]"#
    );
}

#[tokio::test]
async fn a_table_or_option_that_cannot_work_is_refused_with_the_remedy() {
    let db = Db::with(
        "create table t (id int primary key); create table keyless (id int unique); create view v as table t;
        create table late (id int primary key deferrable); create temporary table brief (id int primary key)",
    )
    .await;
    for (arguments, code, remedy) in [
        ("'keyless', 't'", "SD086", "alter table public.keyless add column id"),
        ("'late', 't'", "SD086", "without DEFERRABLE"),
        ("'v', 't'", "SD087", "ordinary or partitioned"),
        ("'brief', 't'", "SD087", "not temporary"),
        ("'sendoff.kept', 't'", "SD087", "of your own"),
        ("null, 't'", "SD087", "table"),
        ("'t', ''", "SD088", "prefix"),
        ("'t', 't.*'", "SD088", "start of the topics"),
        ("'t', repeat('t', 250)", "SD088", "prefix"),
        ("'t', 't', '{upsert}'", "SD088", "Choose among"),
        ("'t', 't', null", "SD088", "Choose among"),
        ("'t', 't', columns => '{id, ID}'", "SD088", "as it is stored"),
        ("'t', 't', columns => '{null}'", "SD088", "as it is stored"),
        ("'t', 't', tenant_column => 'shop'", "SD088", "as it is stored"),
    ] {
        let error =
            db.attempt(&format!("select sendoff.capture({arguments})")).await.expect_err(arguments);
        assert_eq!(error.code().code(), code, "{arguments}");
        assert!(error.hint().unwrap().contains(remedy), "{error:?}");
    }
    let stale = db.session("begin isolation level repeatable read").await;
    assert_eq!(
        stale.code("select sendoff.capture('t', 't', send_existing => true)").await,
        "SD088"
    );

    // Writes through a parent would pass its triggers by.
    db.text("select sendoff.capture('t', 't'); create table parent (id int primary key) partition by list (id)").await;
    assert_eq!(db.code("alter table parent attach partition t default").await, "0A000");
}

#[tokio::test]
async fn every_partition_is_captured_whoever_adds_it() {
    let db = Db::with(
        "create role owns_parts; grant create on schema public to owns_parts; set role owns_parts;
        create table t (id int primary key, v int) partition by list (id); create table one partition of t for values in (1);
        reset role; select sendoff.capture('t', 't', columns => '{v}'); alter table t rename v to w",
    )
    .await;
    let sql = "set role owns_parts; create table two (w int, id int not null); alter table t attach partition two for values in (2);
        insert into two values (7, 2); update t set id = 1; update one set w = 8; reset role";
    assert_eq!(db.events(sql).await, "t.inserted 2, t.deleted 2, t.inserted 1, t.updated 1");
    assert_eq!(db.payload("insert into two values (9, 2)").await["new"], json!({ "w": 9 }));
    assert_eq!(db.code("select sendoff.uncapture('one')").await, "SD087");
    assert_eq!(db.text("select relation, per_row from sendoff.captures").await, "public.t|t");

    db.text("select sendoff.uncapture('t'), sendoff.capture('one', 'one')").await;
    assert_eq!(db.events("update t set w = 0").await, "one.updated 1");
}

#[tokio::test]
async fn a_change_that_the_tables_own_trigger_makes_comes_after_its_cause() {
    let db = Db::with(
        "create table t (id int primary key, v int);
        create function fill() returns trigger language plpgsql as 'begin update t set v = 1 where id = new.id; return null; end';
        create trigger fill after insert on t for each row execute function fill(); select sendoff.capture('t', 't')",
    )
    .await;
    assert_eq!(db.events("insert into t values (1)").await, "t.inserted 1, t.updated 1");
}

#[tokio::test]
async fn columns_can_be_added_renamed_and_dropped_even_under_an_older_snapshot() {
    let db = Db::with(
        "create table t (id int primary key, a int, b int, shop text); create table u (like t including all);
        select sendoff.capture('t', 't'), sendoff.capture('u', 'u', columns => '{a, b}', tenant_column => 'shop')",
    )
    .await;
    let old = db.session("begin isolation level repeatable read; select 1").await;
    for table in ["t", "u"] {
        db.text(&format!(
            "alter table {table} add c int, drop b; alter table {table} rename a to z; alter table {table} rename id to key;
            alter table {table} rename shop to store"
        ))
        .await;
    }
    let insert = "insert into t values (1, 2, 'acme', 3); insert into u values (1, 2, 'acme', 3)";
    let expected = [
        r#"t.inserted 1 {"key":{"key":1},"old":null,"new":{"key":1,"z":2,"store":"acme","c":3}}"#,
        r#"u.inserted 1 acme {"key":{"key":1},"old":null,"new":{"z":2}}"#,
    ];
    old.text(&format!("{insert}; commit")).await;
    let sent = "select concat_ws(' ', topic, ordering_key, tenant, convert_from(payload, 'UTF8')) from sendoff.log order by position";
    assert_eq!(db.text(sent).await, expected.join("\n"));
    db.text("delete from t; delete from u").await;
    assert_eq!(db.changes(insert).await, expected);
    assert_eq!(
        db.text("select changed_columns from sendoff.captures order by relation").await,
        "{}\n{a,b,shop}"
    );

    assert_eq!(
        db.events("alter table t drop constraint t_pkey; update t set z = 0").await,
        "t.updated 1"
    );
    assert_eq!(db.events("alter table t drop key; update t set z = 1").await, "t.updated");
    assert_eq!(
        db.events("alter table t add primary key (store); update t set z = 2").await,
        "t.updated acme"
    );
}

#[tokio::test]
async fn no_size_or_value_fails_the_write() {
    for (kind, rows) in [(PLAIN, 1), (PLAIN, 60), (PARTITIONED, 1)] {
        let db = Db::with(&format!(
            r#"create table t (id text primary key, shop text, "a""%s $1" json, r bytea, k float8, c timestamptz, old interval, new jsonb) {kind};
            select sendoff.capture('t', 't', tenant_column => 'shop'), sendoff.set_limits(payload_bytes => 2000);
            set timezone = 'Asia/Tokyo'; set bytea_output = escape; set extra_float_digits = -3; set search_path = ''"#
        ))
        .await;
        let insert = |id: &str, rest: &str| {
            format!(
                "delete from public.t; insert into public.t select case when n = {rows} then {id} else n::text end, {rest} from generate_series(1, {rows}) n"
            )
        };
        let odd = insert(
            "''",
            r#"'', '"\u0000"', '\x00', 0.1::float8 + 0.2, '2030-01-01Z', '1 day', '1e400'"#,
        );
        let expected = r#"t.inserted "" {"key":{"id":""},"old":null,"new":{"id":"","shop":"","a\"%s $1":"\u0000","r":"\\x00","k":0.30000000000000004,"c":"2030-01-01T00:00:00+00:00","old":"P1D","new":1000"#;
        let last = db.changes(&odd).await.pop().unwrap();
        assert!(last.starts_with(expected), "{last}");

        let truncated = |key| json!({ "key": key, "old": null, "new": null, "truncated": true });
        assert_eq!(
            db.payload(&insert("'a'", "repeat('é', 2000)")).await,
            truncated(json!({ "id": "a" }))
        );
        // Its text is small, and its JSON is not.
        assert_eq!(
            db.payload(&insert("'a'", "repeat(chr(1), 400)")).await,
            truncated(json!({ "id": "a" }))
        );
        assert_eq!(db.payload(&insert("repeat('k', 3000)", "null")).await, truncated(Value::Null));
        let within = "select max(octet_length(ordering_key)), max(octet_length(tenant)), max(length(payload)) <= 2000 from sendoff.log";
        assert_eq!(db.text(within).await, "64|64|t");
    }
}

#[tokio::test]
async fn a_table_can_have_the_most_columns() {
    let columns: String = (1..1600).map(|n| format!(", c{n} text")).collect();
    let db = Db::with(&format!(
        "create table t (id int primary key {columns}); select sendoff.capture('t', 't')"
    ))
    .await;
    let payload = db.payload("insert into t values (1); update t set c1 = 'a'").await;
    assert_eq!(payload["new"].as_object().unwrap().len(), 1600);
}

/// Each cast, operator and check fails if it runs as anyone but the table's owner.
const OWN_TYPES: &str = "
    create function as_me() returns boolean language plpgsql as $$ begin
        if current_user <> 'owns_types' then raise 'ran as %', current_user using errcode = 'P0777'; end if;
        return true;
    end $$;
    create type choice as enum ('a', 'b');
    create function as_json(choice) returns json language sql as $$ select '1'::json where public.as_me() $$;
    create function as_text(choice) returns text language sql as $$ select 'cast' where public.as_me() $$;
    create cast (choice as json) with function as_json;
    create cast (choice as text) with function as_text as implicit;
    create type pair as (c choice);
    create domain checked as int check (public.as_me());
    create domain wrapped as choice check (public.as_me())";

#[tokio::test]
async fn a_writer_needs_no_grant_and_none_of_its_code_runs_as_the_owner() {
    let db = Db::with(&format!(
        "create role owns_types; grant create on schema public to owns_types; set role owns_types; {OWN_TYPES};
        create table t (id int, c choice, cs choice[], p pair, d checked, ds checked[], w wrapped, late int, primary key (id, c));
        create table by_row (like t including all) partition by hash (id);
        create table part partition of by_row for values with (modulus 1, remainder 0);
        insert into t values (0, 'a', '{{a}}', '(a)', 1, '{{1}}', 'b'); reset role"
    ))
    .await;
    let row = json!({ "id": 0, "c": "a", "cs": ["a"], "p": "(a)", "d": 1, "ds": [1], "w": "b", "late": null });
    let capture = "select sendoff.capture(t, 't', tenant_column => 'w', send_existing => true) from unnest('{t, by_row}'::regclass[]) t";
    assert_eq!(db.payload(capture).await["new"], row);
    for sql in [
        "insert into by_row table t",
        "insert into t select n, c, cs, p, d, ds, w from t, generate_series(1, 60) n; update t set d = 1; delete from t where id > 0; update t set d = 1",
    ] {
        assert_eq!(
            db.payload(&format!("set role owns_types; {sql}; reset role")).await["new"],
            row
        );
    }

    // This snapshot still shows the column as an integer.
    let old =
        db.session("set role owns_types; begin isolation level repeatable read; select 1").await;
    db.text("set role owns_types; alter table t alter late type choice using null; reset role")
        .await;
    old.text("insert into t (id, c, late) values (1, 'a', 'b'); commit").await;
    let late = "select convert_from(payload, 'UTF8')::json #>> '{new, late}' from sendoff.log order by position desc limit 1";
    assert_eq!(db.text(late).await, "b");

    // A policy's code does not run as whoever sends the existing rows.
    db.text(
        "create role captures; select sendoff.grant_capture('captures'); grant owns_types to captures;
        alter table t enable row level security, force row level security; create policy mine on t using (as_me())",
    )
    .await;
    let caller = db.session("set role captures").await;
    assert_eq!(
        caller.code("select sendoff.capture('t', 't', send_existing => true)").await,
        "42501"
    );
    assert_eq!(
        caller.text("select sendoff.capture('by_row', 't', send_existing => true)").await,
        "1"
    );
}

#[tokio::test]
async fn the_guides_examples_run() {
    crate::docs::run_examples(include_str!("../../../../docs/capture.md")).await;
}

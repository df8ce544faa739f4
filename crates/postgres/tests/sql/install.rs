//! Installing the schema, and who can then use it.

use futures_util::future::join_all;
use sendoff_devdb::testing::{fresh_database, shared};
use sendoff_postgres::{Database, Error, Schema, Target, VERSION};

use crate::db::{Db, Session, database};

const PRODUCE: &str = "select sendoff.reschedule(sendoff.enqueue('t', '1', 'k', 'a', null, '{}', 'x'), now()),
    sendoff.cancel(sendoff.enqueue_bytes('t', '1')), sendoff.cancel(sendoff.enqueue('t', '1'::json)),
    sendoff.cancel(sendoff.enqueue('t', '1'::jsonb)),
    duplicate from sendoff.enqueue_many('{t}', array['1'], null, '{b}')";
const PRODUCED: &str = "rescheduled|cancelled|cancelled|cancelled|f";

/// Creates a role with no privileges, and returns its URL for the same database.
async fn role(admin: &Session, url: &str, name: &str) -> String {
    admin.text(&format!("create role {name} login password 'secret'")).await;
    format!("postgres://{name}:secret@{}", url.rsplit_once('@').unwrap().1)
}

#[tokio::test]
async fn a_producer_role_can_enqueue_and_cancel_and_nothing_else() {
    let db = Db::new().await;
    let producer = Session::open(&role(&db, &db.url, "producer").await).await;
    assert_eq!(producer.code(PRODUCE).await, "42501");
    db.text("select sendoff.grant_producer('producer')").await;
    assert_eq!(producer.text(PRODUCE).await, PRODUCED);
    assert_eq!(producer.code("select sendoff.enqueue('', '1')").await, "SD001");

    assert_eq!(producer.code("select from sendoff.log").await, "42501");
    let allowed = "select proname from pg_proc
        where pronamespace = 'sendoff'::regnamespace and has_function_privilege(oid, 'execute')
        union select relname from pg_class
        where relnamespace = 'sendoff'::regnamespace and has_table_privilege(oid, 'select, insert, update, delete')
        order by 1";
    assert_eq!(
        producer.text(allowed).await,
        "cancel\ncreate_task\ncreate_task_as_owner\ndebounce\ndebounce_as_owner\ndebounce_bytes\n\
        delete_schedule\nenqueue\nenqueue_as_owner\nenqueue_bytes\nenqueue_bytes_v1\n\
        enqueue_many\nenqueue_many_as_owner\nenqueue_many_v1\nenqueue_v1\nmigrations\nmoment\n\
        next_tick\nput_schedule\nput_schedule_as_owner\nreschedule"
    );
}

#[tokio::test]
async fn the_search_path_does_not_matter() {
    for path in ["''", "public, pg_catalog"] {
        let url = fresh_database();
        let name = url.rsplit_once('/').unwrap().1;
        let setup = format!(
            "alter database {name} set search_path = {path};
            create table log (); create table idempotency_keys (); create table given_ids ();
            create table migrations (); create table lanes (); create sequence positions"
        );
        Session::open(&url).await.text(&setup).await;
        let db = Db::at(url).await;
        assert_eq!(db.text(PRODUCE).await, PRODUCED);
        let counts = "select (select count(*) from sendoff.log), count(*) from public.log";
        assert_eq!(db.text(counts).await, "5|0");
    }
}

#[tokio::test]
async fn owners_of_ready_made_schemas_install_side_by_side() {
    let url = fresh_database();
    let admin = Session::open(&url).await;
    for name in ["order", "2nd"] {
        let owner = role(&admin, &url, &format!("owner_{name}")).await;
        admin.text(&format!("create schema \"{name}\" authorization owner_{name}")).await;
        assert_eq!(database(&owner, name.parse().unwrap()).migrate().await.unwrap(), 0);

        let own = |sql: &str| sql.replace("sendoff.", &format!("\"{name}\"."));
        let owner = Session::open(&owner).await;
        assert_eq!(owner.text(&own(PRODUCE)).await, PRODUCED);
        assert_eq!(owner.text(&own("select count(*) from sendoff.log")).await, "5");
        owner
            .text(&own(
                "select sendoff.set_limits(id_bytes => 1), sendoff.grant_producer('postgres')",
            ))
            .await;
        assert_eq!(owner.code(&own("select sendoff.enqueue('t', '1', id => 'xx')")).await, "SD014");
    }
    assert_eq!(admin.text("select to_regnamespace('sendoff') is null").await, "t");
}

#[tokio::test]
async fn one_of_several_migrations_at_once_installs() {
    let url = fresh_database();
    let name = url.rsplit_once('/').unwrap().1;
    let strict = format!("alter database {name} set default_transaction_isolation = serializable");
    Session::open(&url).await.text(&strict).await;
    let migrate = async |_| database(&url, Schema::default()).migrate().await.unwrap();
    let mut found = join_all((0..4).map(migrate)).await;
    found.sort_unstable();
    assert_eq!(found, [0, VERSION, VERSION, VERSION]);
}

#[tokio::test]
async fn a_missing_or_newer_schema_is_named_with_its_remedy() {
    let url = fresh_database();
    let target = Target::parse(&url).unwrap();
    let refusal = async || Database::open(target.clone(), Schema::default()).await.err();
    assert!(refusal().await.unwrap().to_string().contains("run `sendoff migrate`"));

    let db = Db::at(url).await;
    db.text(&format!("insert into sendoff.migrations values ({VERSION} + 1, {VERSION})")).await;
    assert!(refusal().await.is_none());
    db.text(&format!("insert into sendoff.migrations values ({VERSION} + 2)")).await;
    assert!(refusal().await.unwrap().to_string().contains("upgrade sendoff"));
    assert!(matches!(db.database.migrate().await, Err(Error::SchemaNewer(_))));
}

#[tokio::test]
async fn a_database_that_is_not_utf8_is_refused() {
    for encoding in ["latin1", "sql_ascii"] {
        let create = format!(
            "create database {encoding} encoding '{encoding}' locale 'C' template template0"
        );
        shared().psql("postgres", &create).unwrap();
        let migrated = database(&shared().url_for(encoding), Schema::default()).migrate().await;
        let error = migrated.unwrap_err().to_string();
        assert!(error.contains("UTF8") && error.contains(&encoding.to_uppercase()), "{error}");
    }
}

//! The test kit's own tests, and Sendoff's stores and handlers under its suites.

mod assertions;
mod delivering;
mod destinations;
mod handlers;
mod stores;
mod timing;
mod transactions;

use sendoff::{Database, Schema, Target};
use sendoff_devdb::testing::{fresh_database, migrated_database};
use tokio_postgres::{Client, NoTls};

/// A new database with the schema in it, and its URL.
async fn database(schema: &Schema) -> (Database, String) {
    let url = if *schema == Schema::default() { migrated_database() } else { fresh_database() };
    let database = Database::new(Target::parse(&url).unwrap(), schema.clone());
    database.migrate().await.unwrap();
    (database, url)
}

async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// What an assertion says as it fails.
fn failure<T>(assertion: impl FnOnce() -> T) -> String {
    let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(assertion));
    *ended.err().expect("the assertion held").downcast().unwrap()
}

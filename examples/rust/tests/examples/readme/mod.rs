//! The README's example.

use crate::support::Db;

include!("example.rs");

#[tokio::test]
async fn the_readmes_example_enqueues_a_message() {
    assert!(include_str!("../../../../../README.md").contains(include_str!("example.rs")));
    let db = Db::new().await;
    refund(&sqlx::PgPool::connect(&db.url).await.unwrap()).await.unwrap();
    let enqueued = db.text("select topic || ' ' || ordering_key from sendoff.messages").await;
    assert_eq!(enqueued, "refunds.due customer-7");
}

//! Schedules, for the suite that every driver passes.

use std::time::Duration;

use sendoff::{EnqueueError, Missed, Producer, Refusal, Schedule};

use crate::{
    db::{Db, refused},
    drivers::Driver,
};

pub(crate) async fn schedules_join_the_transaction<D: Driver>() -> Result<(), EnqueueError> {
    let (db, producer) = (Db::new().await, Producer::new());
    let stored = async || -> String {
        let sql = "select concat_ws('|', string_agg(concat_ws('|', name, cron, timezone, missed, topic, payload,
            metadata, tenant, ordering_key, expire_after), '')) from sendoff.stored_schedules";
        db.client.query_one(sql, &[]).await.unwrap().get(0)
    };
    let schedule =
        Schedule::new("a", "0 9 * * MON", "t").timezone("Asia/Tokyo").missed(Missed::All);
    let schedule = schedule.payload("[1,  2]").metadata("m", "?").tenant("acme").ordering_key("k");
    let schedule = schedule.expire_after(Duration::from_millis(1500));
    for commit in [false, true] {
        assert_eq!(stored().await, "");
        let mut tx = D::begin(&db.url).await;
        producer.put_schedule(&mut tx, &schedule).await?;
        tx.end(commit).await;
    }
    let expected = r#"a|0 9 * * MON|Asia/Tokyo|all|t|[1,  2]|{"m": "?"}|acme|k|00:00:01.5"#;
    assert_eq!(stored().await, expected);

    let mut tx = D::begin(&db.url).await;
    let nul = producer.put_schedule(&mut tx, &schedule.clone().tenant("\0")).await;
    assert_eq!(refused(nul).1, Refusal::Nul { field: "tenant" });
    let (_, wrong) = refused(producer.put_schedule(&mut tx, &Schedule::new("b", "9", "t")).await);
    assert_eq!(wrong.sqlstate(), "SD081");
    assert!(wrong.to_string().starts_with("cron \"9\" must have five fields"), "{wrong}");
    tx.end(false).await;

    let mut tx = D::begin(&db.url).await;
    assert!(producer.delete_schedule(&mut tx, "a").await?);
    assert!(!producer.delete_schedule(&mut tx, "a").await?);
    tx.end(true).await;
    assert_eq!(stored().await, "");
    Ok(())
}

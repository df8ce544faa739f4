use sendoff::{NewMessage, Producer};

async fn refund(pool: &sqlx::PgPool) -> anyhow::Result<()> {
    let mut tx = pool.begin().await?;
    let message = NewMessage::text("refunds.due", r#"{"ticket": 91}"#).ordering_key("customer-7");
    Producer::new().enqueue(&mut tx, message).await?;
    Ok(tx.commit().await?)
}

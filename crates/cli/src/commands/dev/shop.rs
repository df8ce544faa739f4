//! The demo's producer. It enqueues as any application does: in the transaction that writes the order.

use std::{convert::Infallible, time::Duration};

use miette::{IntoDiagnostic, Result, WrapErr};
use sendoff::{Schema, Target};
use serde_json::json;
use tokio_postgres::Client;

use super::{built_in::DEMO, welcome::Welcome};
use crate::output::print;

pub(super) const PAID: &str = "demo.paid";
/// The receiver rejects this, so it is dead and holds back its key.
pub(super) const INVOICE: &str = "demo.invoice";
/// The receiver leaves the outcome of this unknown.
pub(super) const REFUND: &str = "demo.refund";

/// Each is a tenant, and one of its customers.
const CUSTOMERS: [(&str, &str); 3] = [("acme", "ada"), ("globex", "bo"), ("initech", "cy")];
const ORDER_INTERVAL: Duration = Duration::from_secs(2);
/// The console's link is printed again after this many orders, since it scrolls away.
const ORDERS_PER_LINK: usize = 5;

pub(super) async fn run(target: &Target, schema: &Schema, welcome: &Welcome) -> Result<Infallible> {
    let (mut client, connection) = target.connect("demo shop").await.into_diagnostic()?;
    tokio::spawn(connection);
    let opened = client.batch_execute(&schema.sql(&opening())).await;
    opened.into_diagnostic().wrap_err("the demo's shop cannot open")?;
    let mut orders = 0;
    loop {
        let ((tenant, customer), declined) = (CUSTOMERS[orders % CUSTOMERS.len()], orders % 5 == 1);
        let id = order(&mut client, schema, tenant, customer, declined).await;
        let id = id.into_diagnostic().wrap_err("the demo's shop cannot write an order")?;
        let end = if declined {
            "rolled back: its two messages will never be sent"
        } else {
            "committed with two messages"
        };
        let mut text = format!("The shop: {customer}'s order {id} {end}.\n");
        orders += 1;
        if orders.is_multiple_of(ORDERS_PER_LINK) {
            text += &format!("See what is stuck, and fix it: {}\n", welcome.console);
        }
        // A terminal that is paused must not stop the relay's other work.
        tokio::task::spawn_blocking(|| print(text)).await.into_diagnostic()??;
        tokio::time::sleep(ORDER_INTERVAL).await;
    }
}

/// Gives one tenant a limit and a backlog, and enqueues the messages that get stuck.
fn opening() -> String {
    format!(
        r#"create table if not exists demo_orders (
            id bigint generated always as identity primary key, customer text not null);
        select sendoff.set_tenant('{DEMO}', 'umbrella', rate => '30/m', actor => 'sendoff dev');
        select sendoff.enqueue('demo.newsletter', json_build_object('reader', reader), tenant => 'umbrella')
        from generate_series(1, 300) reader;
        select sendoff.enqueue(topic, '{{"invoice": 7}}', ordering_key => 'di', tenant => 'acme')
        from unnest(array['{INVOICE}', 'demo.receipt', 'demo.thanks']) topic;
        select sendoff.enqueue('{REFUND}', '{{"refund": 91}}', ordering_key => 'ed', tenant => 'globex');"#
    )
}

async fn order(
    client: &mut Client,
    schema: &Schema,
    tenant: &str,
    customer: &str,
    declined: bool,
) -> Result<i64, tokio_postgres::Error> {
    let transaction = client.transaction().await?;
    let insert = "insert into demo_orders (customer) values ($1) returning id";
    let id: i64 = transaction.query_one(insert, &[&customer]).await?.get(0);
    let enqueue =
        schema.sql("select sendoff.enqueue($1, $2::json, ordering_key => $3, tenant => $4)");
    for topic in ["demo.placed", PAID] {
        transaction
            .execute(&*enqueue, &[&topic, &json!({ "order": id }), &customer, &tenant])
            .await?;
    }
    if declined {
        transaction.rollback().await?
    } else {
        transaction.commit().await?
    }
    Ok(id)
}

//! Handlers that give a reply.

use std::{collections::BTreeMap, time::Duration};

use sendoff::{Answer, Context, DeliveredPayload, Handled, Handler, Handlers, Reply};

use crate::support::*;

const NEXT: &str =
    "select string_agg(convert_from(payload, 'UTF8'), ' ' order by metadata ->> 'cause-id')
    from sendoff.log where topic = 'next'";

/// A slow attempt's reply comes by way of its watchdog, and a quick one's does not.
async fn quote(context: Context) -> Handled {
    match context.id.as_str() {
        "retried" if context.attempt() == 1 => return Ok(Answer::Retry("not yet".into())),
        "silent" => return Ok(Answer::Done),
        "slow" => tokio::time::sleep(Duration::from_millis(50)).await,
        _ => {}
    }
    Ok(Answer::Reply(Reply::json(&BTreeMap::from([("for", &context.id)]))?))
}

#[tokio::test]
async fn a_handlers_reply_is_kept_with_its_attempt_and_passed_on() {
    let db = Db::new().await;
    let steps = Handler::raw(quote).then(Handler::raw(async |_| Ok(Answer::Done)));
    let relay = db.relay(
        |queue| queue.delivered_topic("next").delivered_payload(DeliveredPayload::Reply),
        Handlers::new().route("t", steps).unwrap(),
    );
    for id in ["quick", "retried", "silent", "slow"] {
        db.enqueue(id, "t", "").await;
    }
    let relay = Running::start(relay).await;
    db.await_states("delivered 4").await;
    relay.stop().await;
    assert_eq!(db.text(NEXT).await, r#"{"for":"quick"} {"for":"retried"} null {"for":"slow"}"#);

    let history = async |id, with_content| {
        db.database.message(id, with_content).await.unwrap().queues.remove(0).history
    };
    assert_eq!(history("quick", true).await[0].reply.as_ref().unwrap().body, r#"{"for":"quick"}"#);
    let bodies = history("retried", true).await.into_iter().map(|it| it.reply.map(|it| it.body));
    assert_eq!(Vec::from_iter(bodies), [None, Some(r#"{"for":"retried"}"#.into())]);
    let unasked = history("quick", false).await.remove(0);
    assert_eq!((unasked.reply_bytes, unasked.reply), (Some(15), None));
}

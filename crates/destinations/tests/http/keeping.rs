//! `keep_reply`.

use std::{future::pending, time::Duration};

use sendoff_core::{Delivery, Destination, Outcome, Reply};
use sendoff_destinations::http::{Http, Options};
use tokio::{io::AsyncWriteExt, time::sleep};

use crate::{
    common::{delivery, held, soon},
    http,
    receiver::{Receiver, listen, read_request, reply},
};

fn keeping(keep_reply: usize) -> Options {
    Options { keep_reply, ..Options::default() }
}

async fn call(http: &Http, delivery: Delivery) -> (Outcome, Reply) {
    let mut replies = Vec::new();
    let outcome = soon(http.send_with_replies(&[delivery], &mut replies)).await.remove(0);
    (outcome, replies.remove(0))
}

#[tokio::test]
async fn a_body_is_kept_up_to_the_limit_and_says_if_there_was_more() {
    let body: Vec<_> = (0..=255).cycle().take(200_000).collect();
    let receiver = Receiver::replying(reply(201, &[("content-type", "a/b")], &body)).await;
    let whole = Reply::http(201).with_body(body, Some("a/b"));
    for http2 in [false, true] {
        for limit in [200_000, 199_999, 1, 0] {
            let http = http(&receiver.url, &Options { http2, ..keeping(limit) });
            let (outcome, reply) = call(&http, delivery("m")).await;
            assert_eq!((outcome, reply.is_truncated()), (Outcome::Delivered, limit < 200_000));
            assert_eq!(reply, whole.clone().cut_to(limit));
        }
    }
}

#[tokio::test]
async fn a_slow_body_is_waited_for_and_one_that_never_ends_is_still_a_delivery() {
    for ending in ["slow", "closed", "stalled"] {
        let url = listen(move |mut stream| async move {
            read_request(&mut stream).await;
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\n12").await.unwrap();
            match ending {
                "slow" => sleep(Duration::from_millis(400)).await,
                "closed" => return,
                _ => pending().await,
            }
            stream.write_all(b"34").await.unwrap();
        });
        let mut message = held("m");
        if ending == "stalled" {
            message.timeout = Duration::from_secs(2);
        }
        let (outcome, reply) = call(&http(&url.await, &keeping(100)), message).await;
        let body = |text: &'static str| Reply::http(200).with_body(text, None);
        let expected = if ending == "slow" { body("1234") } else { body("12").truncated() };
        assert_eq!((outcome, reply), (Outcome::Delivered, expected), "{ending}");
    }
}

#[tokio::test]
async fn a_failure_is_kept_without_secrets_and_still_has_its_reason() {
    let receiver = Receiver::replying(reply(422, &[], b"bad\n\xff key hunter2!")).await;
    let http = http(&format!("{}?key=hunter2", receiver.url), &keeping(100));
    let (outcome, reply) = call(&http, delivery("m")).await;
    assert_eq!(
        outcome,
        Outcome::Failed("HTTP 422 Unprocessable Entity: bad \u{fffd} key ***!".into())
    );
    assert_eq!(reply, Reply::http(422).with_body(&b"bad\n\xff key ***!"[..], None));
}

//! The `traceparent` that a handler and a Cloud Task's worker are given.

use std::{sync::mpsc, time::Duration};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use sendoff::{Database, Handlers, Relay, Schema, Target};

use crate::{
    collector::{Collector, hex},
    support::{api::*, *},
};

#[test]
fn a_handler_goes_on_from_the_span_in_the_docs_example() {
    let (app, (tell, told)) = (App::new(), mpsc::channel());
    let target = Target::parse_with_env(&app.url, |_| None).unwrap();
    let handlers = Handlers::new().on_topic("refunds.*", move |message: sendoff::Context| {
        _ = tell.send(
            [message.traceparent().unwrap(), &message.metadata["traceparent"]].map(String::from),
        );
        async { Ok(sendoff::Answer::Done) }
    });
    let relay = Relay::builder(&Database::new(target, Schema::default()));
    let relay = relay.tracer(SdkTracerProvider::builder().build().tracer("test"));
    let relay = relay.handle("refunds", handlers.unwrap()).build().unwrap();
    app.sql(examples(include_str!("../../../../docs/telemetry.md"), "sql")[0]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async { relay.run_once(Duration::from_secs(300)).await }).unwrap();

    let [own, producers] = told.try_recv().unwrap();
    let same = own.split('-').zip(producers.split('-')).map(|(a, b)| a == b);
    assert_eq!(Vec::from_iter(same), [true, true, false, true], "only the span's id differs");
}

#[test]
fn a_task_keeps_its_own_traceparent_or_gets_its_attempts() {
    const QUEUE: &str = "projects/shop/locations/here/queues/mail";
    let (worker, collector) = (Receiver::ok(), Collector::new());
    let host = worker.url.trim_start_matches("http://");
    let app = App::with(&format!("[cloud_tasks]\nallow_hosts = ['{host}']"));
    let mut command = collector.command(&app, &["serve", "--listen", "127.0.0.1:0"]);
    let relay = Api::start(command.env("SENDOFF_TOKEN", OPERATOR));
    let headers = format!("authorization: Bearer {OPERATOR}\r\ncontent-length: 2");
    let created = relay.open(&format!("PATCH /v2/{QUEUE} HTTP/1.0\r\n{headers}\r\n\r\n{{}}"));
    assert_eq!(Answer::read(created).status, 200);
    let create =
        |more| app.sql(&format!("select sendoff.create_task('{QUEUE}', '{}', {more})", worker.url));

    create("'bare'");
    let span = collector.await_spans(1).remove(0);
    assert_eq!(span.name, "deliver projects/*");
    assert!(worker.await_body("bare").header("traceparent").contains(&hex(&span.span_id)));
    create(r#"'own', headers => '{"traceparent": "its-own"}'"#);
    assert_eq!(worker.await_body("own").header("traceparent"), "its-own");
}

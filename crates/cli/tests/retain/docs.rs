//! The examples in docs/retention.md.

use std::process::Command;

use crate::{
    AT_ONCE, FOLDER, QUEUE,
    support::{App, Process, binary, examples},
};

const PAGE: &str = include_str!("../../../../docs/retention.md");

#[test]
fn every_example_runs() {
    let app = App::with(&QUEUE.replace("'q.*'", "'refunds.*'"));
    app.cli("apply").ok();
    app.enqueue_with("refunds.due", "customer-7", "text", "id => 'refund-91'");
    app.deliver();

    app.config(&format!("{AT_ONCE}{FOLDER}"));
    app.cli("prune --force").ok();
    let script = format!("sendoff() {{ \"$0\" \"$@\"; }}\n{}", examples(PAGE, "sh").concat());
    let mut shell = Command::new("sh");
    shell.args(["-exc", &script]).arg(binary()).current_dir(app.dir());
    Process::spawn(shell.env("DATABASE_URL", &app.url)).wait().ok();
    assert_eq!(app.payloads(), 2);

    app.write("line.jsonl", examples(PAGE, "json").concat().replace('\n', ""));
    assert_eq!(app.json("enqueue line.jsonl")["enqueued"], 1);
}

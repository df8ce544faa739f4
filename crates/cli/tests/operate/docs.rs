//! The examples in the pages about operating.

use std::process::Command;

use crate::{Picky, support::*};

const PAGES: [&str; 2] = [
    include_str!("../../../../docs/command-line.md"),
    include_str!("../../../../docs/operating.md"),
];

fn blocks(language: &str) -> String {
    PAGES.into_iter().flat_map(|page| examples(page, language)).collect()
}

#[test]
fn every_example_runs() {
    let picky = Picky::new();
    let app = App::with(&picky.queue("refunds", ""));
    let relay = app.serve();
    for (id, key, body) in [
        ("refund-91", "customer-7", "dead no such ticket"),
        ("refund-92", "customer-7", "behind"),
        ("refund-93", "customer-8", "unknown"),
        ("refund-94", "customer-9", "retrying"),
    ] {
        app.enqueue_with("refunds", key, body, &format!("id => '{id}'"));
    }
    app.await_states("refunds", "blocked 1, dead 1, retrying 1, unknown 1");
    relay.stop();

    app.write("refunds.jsonl", blocks("json"));
    let script = format!("sendoff() {{ \"$0\" \"$@\"; }}\n{}", blocks("sh"));
    let mut shell = Command::new("sh");
    shell.args(["-exc", &script]).arg(binary()).current_dir(app.dir());
    Process::spawn(shell.env("DATABASE_URL", &app.url)).wait().ok();
    app.sql(&format!("create role grafana; {}", blocks("sql")));
    assert_eq!(
        app.sql("select string_agg(action, ' ' order by id) from sendoff.audit_log"),
        "pause set resume set replay resolve_delivered run discard erase"
    );
}

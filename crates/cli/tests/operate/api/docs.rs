//! The examples in docs/api.md.

use crate::{
    Picky,
    support::{api::*, *},
};

const PAGE: &str = include_str!("../../../../../docs/api.md");
const WEBHOOKS: &str = include_str!("../../../../../docs/webhooks.md");

#[test]
fn every_example_runs_and_every_path_is_listed() {
    let picky = Picky::new();
    let app = App::with(&(picky.queue("refunds", "") + &examples(PAGE, "toml").concat()));
    // The first starts the server.
    let [start, calls @ ..] = &examples(PAGE, "sh")[..] else { panic!("there is no example") };
    let start = start.replace("--listen 8080", "--listen 0");
    let start = format!("sendoff() {{ echo $SENDOFF_TOKEN; exec \"$0\" \"$@\"; }}\n{start}");
    let mut shell = without_settings("sh");
    shell.args(["-ec", &start]).arg(binary()).current_dir(app.dir()).env("DATABASE_URL", &app.url);
    let api = Api::start(shell.env("ANA_TOKEN", OPERATOR));
    app.enqueue_with("refunds", "customer-7", "dead no such ticket", "id => 'refund-91'");
    app.enqueue_with("refunds", "customer-8", "unknown", "id => 'refund-93'");
    app.await_states("refunds", "dead 1, unknown 1");
    picky.mend();

    let mut shell = without_settings("sh");
    shell.args(["-exc", &calls.concat().replace("127.0.0.1:8080", &api.address)]);
    shell.env("SENDOFF_TOKEN", api.process.stdout().trim()).env("NO_PROXY", "*");
    Process::spawn(&mut shell).wait().ok();
    app.await_states("refunds", "delivered 5");
    assert_eq!(
        app.sql("select string_agg(action, ' ' order by id) from sendoff.audit_log"),
        "set replay resolve_delivered"
    );
    for (path, methods) in api.get("openapi.json")["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let line = format!("`{} {}`", method.to_uppercase(), path.replace("/api/v1", ""));
            let within_tenant = line.replace("/queues/{queue}/tenants/{tenant}", "");
            assert!(PAGE.contains(&line) || WEBHOOKS.contains(&within_tenant), "{line}");
        }
    }
}

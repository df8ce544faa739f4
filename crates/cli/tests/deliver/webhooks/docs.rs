//! The examples in docs/webhooks.md.

use super::*;

const PAGE: &str = include_str!("../../../../../docs/webhooks.md");

#[test]
fn every_example_runs() {
    let receiver = Receiver::ok();
    let allow = format!("allow_hosts = ['{}']", receiver.url.strip_prefix("http://").unwrap());
    let app = App::with(&format!("{}{allow}", examples(PAGE, "toml")[0]));
    let [start, create, rest @ ..] = &examples(PAGE, "sh")[..] else {
        panic!("an example is missing")
    };
    let shell = |script: &str| {
        let script = script
            .replace("--listen 8080", "--listen 0")
            .replace("https://acme.example", &receiver.url);
        let mut shell = without_settings("sh");
        shell.args(["-ec", &script]).arg(binary()).current_dir(app.dir());
        shell.env("DATABASE_URL", &app.url).env("NO_PROXY", "*");
        shell
    };
    let start = format!(
        "sendoff() {{ echo $WEBHOOKS_KEY $SENDOFF_WEBHOOKS_TOKEN; exec \"$0\" \"$@\"; }}\n{start}"
    );
    let api = Api::start(&mut shell(&start));
    let printed = api.process.stdout();
    let (key, token) = printed.trim().split_once(' ').unwrap();
    let run = |script: &str, endpoint: &str| {
        let script = format!(
            "sendoff() {{ \"$0\" \"$@\"; }}\n{}",
            script.replace("127.0.0.1:8080", &api.address)
        );
        let variables =
            [("WEBHOOKS_KEY", key), ("SENDOFF_WEBHOOKS_TOKEN", token), ("ENDPOINT", endpoint)];
        Process::spawn(shell(&script).envs(variables)).wait().ok()
    };
    let created = run(create, "").json();
    let [enqueue, view] = examples(PAGE, "sql")[..] else { panic!("an example is missing") };
    app.sql(enqueue);
    app.await_states("customers", "delivered 1");
    let id = created["id"].as_str().unwrap();
    let printed = run(&rest.concat(), id).stdout;
    assert!(printed.contains("invoice.paid") && printed.contains("/portal?token="), "{printed}");
    assert_eq!(receiver.count(), 2);
    assert!(receiver.arrivals().iter().all(|arrival| verifies(&created["secret"], arrival)));

    let delivery = app.sql("select sequence from sendoff.attempts");
    let lines = [
        format!("show {id}"),
        format!("secret {id}"),
        format!("delivery {id} {delivery}"),
        format!("retry {id} {delivery}"),
        format!("update {id} --disable --header a:b"),
        format!("create {} --topics invoice.a,invoice.b", receiver.url),
        format!("delete {id}"),
        "portal --revoke".into(),
    ];
    let script =
        lines.map(|line| format!("sendoff webhooks {line} --queue customers --tenant acme\n"));
    let printed = run(&script.concat(), id).stdout;
    for word in
        ["\nwhsec_", "\"invoice\": 91", "manual", "invoice.a, invoice.b", "Deleted", "revoked: 1"]
    {
        assert!(printed.contains(word), "{word}: {printed}");
    }
    let reader = format!("reader_{}", fastrand::u32(..));
    app.sql(&format!(
        "create role {reader}; select sendoff.grant_reader('{reader}'); set role {reader}"
    ));
    assert_eq!(
        (app.sql(view), app.number("select count(*) from sendoff.endpoints")),
        (String::new(), 1)
    );
    app.refusal("select sealed from sendoff.webhook_endpoints");
}

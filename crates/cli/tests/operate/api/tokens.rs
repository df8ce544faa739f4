//! Who may call what.

use serde_json::{Value, json};

use super::Site;
use crate::support::{api::*, *};

const FILE: &str = "[queues.out]\ntopics = ['*']\nstdout = {}\n";

/// Each operation in the document, with the role that it names.
fn operations(api: &Api) -> Vec<(String, Value)> {
    let mut all = Vec::new();
    for (path, methods) in api.get("openapi.json")["paths"].as_object().unwrap() {
        let path = path.strip_prefix("/api/v1/").unwrap().replace(['{', '}'], "");
        for (method, operation) in methods.as_object().unwrap() {
            let line = format!("{} {path}", method.to_uppercase());
            all.push((line, operation["security"][0]["token"][0].clone()));
        }
    }
    all
}

#[test]
fn each_operation_needs_its_role() {
    let site = Site::new();
    let operations = operations(&site.api);
    assert!(operations.len() > 15);
    for (line, role) in operations {
        let expected = match line.split_once(' ').unwrap() {
            (_, "caller" | "openapi.json") => Value::Null,
            (_, "enqueue" | "enqueue/batch" | "debounce") => json!("enqueue"),
            (_, "queues/queue/claim" | "claims/extend" | "claims/settle") => json!("worker"),
            (_, path) if path.contains("tenant/endpoints") || path.contains("/portal") => {
                json!("webhooks")
            }
            ("GET", path) if path != "check" => json!("read"),
            _ => json!("operator"),
        };
        assert_eq!(role, expected, "{line}");
        let status = |token: &str| site.api.send(token, &line, "", "").status;
        assert_eq!([status(""), status(&format!("{OPERATOR}x"))], [401, 401], "{line}");
        for (token, has) in [(READ, "read"), (ENQUEUE, "enqueue"), (WORKER, "worker")] {
            assert_eq!(status(token) == 403, !role.is_null() && role != has, "{has}: {line}");
        }
    }
    assert_eq!(site.audit(), "");
}

#[test]
fn content_goes_only_to_an_operator_who_asks() {
    let Site { api, .. } = &Site::new();
    api.send(READ, "GET messages/dead?payload=true", "", "").refused(403, "payload");
    let unasked = api.call("GET messages/dead", Value::Null);
    assert!(unasked.json(200).get("payload").is_none() && !unasked.text.contains("hunter2"));
    assert!(unasked.head.contains("no-store"));
    let asked = api.get("messages/dead?payload=true");
    assert_eq!(
        (&asked["payload"], &asked["metadata"]["m"]),
        (&json!("ZGVhZA=="), &json!("hunter2"))
    );
}

#[test]
fn with_no_token_there_is_no_api_or_console() {
    let app = App::with(FILE);
    let api = Api::start(app.command(&["serve", "--listen", "0"]).env("SENDOFF_TOKEN", ""));
    assert!(api.address.starts_with("127.0.0.1:") && api.process.log().contains("SENDOFF_TOKEN"));
    let status = |path| Answer::get(&api.address, path).status;
    assert_eq!(["/", "/login", "/api/v1/status", "/readyz"].map(status), [404, 404, 404, 200]);
}

#[test]
fn a_named_token_is_in_the_audit_log_and_no_token_is_in_the_log() {
    let app = App::with(&format!("{FILE}[tokens.ana]\nrole = 'operator'\nsecret.file = 'ana'"));
    app.write("ana", "anas-token\n");
    let api = Api::start(app.listener().args(["--log", "debug"]));
    let caller = api.send("anas-token", "GET caller", "", "").json(200);
    assert_eq!(caller, json!({ "name": "ana", "role": "operator" }));
    api.send("anas-token", "POST queues/out/pause", "", r#"{"reason": "lunch"}"#).json(200);
    api.post("queues/out/resume", Value::Null);
    let audit = app.sql("select actor, action, reason from sendoff.audit_log order by id");
    assert_eq!(audit, "ana|pause|lunch\noperator|resume|");
    assert!(!api.process.stop().stderr.contains("s-token"));
}

#[test]
fn a_token_that_cannot_work_is_refused_and_never_quoted() {
    let app = App::with(FILE);
    let refused = |command: &mut std::process::Command, words: &str| {
        assert!(!Process::spawn(command).wait().refused(&[words]).stderr.contains("s-token"));
    };
    refused(app.listener().env("SENDOFF_READ_TOKEN", "two words-token"), "SENDOFF_READ_TOKEN");
    refused(app.listener().env("SENDOFF_READ_TOKEN", OPERATOR), "are the same");
    for (table, words) in [
        ("secret.env = 'A'", "role is missing"),
        ("role = 'reader'", "did you mean \"read\""),
        ("role = 'read'\nsecret.env = 'SENDOFF_TOKEN'", "are the same"),
        ("role = 'read'\nsecret.env = 'ANAS_TOKEN'", "ANAS_TOKEN is not set"),
    ] {
        app.config(&format!("{FILE}[tokens.ana]\n{table}"));
        refused(&mut app.listener(), words);
    }
    assert!(app.run(&["check"]).stdout.contains("ANAS_TOKEN is not set"));
    // A relay that does not listen needs none.
    app.declare();
}

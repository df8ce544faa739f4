//! Files that are wrong: each gets its line and its cause, and none has a secret repeated.

use sendoff::config::Config;

use crate::{assert_blames, http, parse, queue, render};

#[track_caller]
fn refused(text: &str, line: usize, cause: &str) {
    assert_blames(&parse(text).expect_err(text), line, cause);
}

#[test]
fn a_slip_gets_a_suggestion() {
    refused("\n\nleese = \"5s\"", 3, r#"unknown key "leese"; did you mean "lease"?"#);
    refused("[queue.q]", 1, r#"did you mean "queues"?"#);
    refused(&queue("concurency = 5"), 3, r#"did you mean "concurrency"?"#);
    refused(&queue("zzz = 5"), 3, "expected one of: topics, start,");
    refused(&queue("retry = { max_attempt = 5 }"), 3, r#"did you mean "max_attempts"?"#);
    refused(&queue("ordering = \"Keys\""), 3, r#"did you mean "key"?"#);
    refused(&queue("start = \"earlist\""), 3, r#"did you mean "earliest"?"#);
    refused(&queue("[queues.q.htpp]"), 3, r#"did you mean "http"?"#);
    refused(&(queue("") + "zzz = 1"), 5, "none is expected here");
    refused(&http("url = \"http://a\"\nformat = \"cloudevent\""), 6, r#""cloudevents"?"#);
    let limit = queue("limit = \"airlin\"") + "[limits.airline]\nconcurrency = 1";
    refused(&limit, 3, r#"there is no [limits.airlin]; did you mean "airline"?"#);
}

#[test]
fn impossible_policies() {
    for (keys, cause) in [
        ("rate = \"0/s\"", "above zero"),
        ("rate = \"-1/s\"", "above zero"),
        ("rate = \"NaN/s\"", "above zero"),
        ("rate = \"1e-30/s\"", "one in 100 years"),
        ("rate = 50", "expected a rate like \"50/s\""),
        ("burst = 0", "must be from 1"),
        ("concurrency = 0", "must be from 1"),
        ("concurrency = -1", "must be from 1"),
        ("concurrency = 99999999999999999999", "must be from 1"),
        ("concurrency = \"4\"", "expected a whole number"),
        ("timeout = \"0s\"", "more than zero"),
        ("timeout = 30", "expected a duration"),
        ("timeout = \"36526d\"", "100 years"),
        ("lanes = 65", "more than concurrency (64)"),
        ("lanes = 257\nconcurrency = 300", "at most 256"),
        ("lanes = 2\nlimit = \"l\"\n[limits.l]\nconcurrency = 4", "must be 1 beside limit"),
        ("weight = 2", "add limit, or remove weight"),
        ("weight = 0", "must be from 1"),
        ("weight = 10001\nlimit = \"l\"\n[limits.l]\nconcurrency = 4", "at most 10000"),
        ("tenants.rate = \"0/s\"", "above zero"),
        ("tenants.rate = \"1e-30/s\"", "one in 100 years"),
        ("tenants.burst = 5", "needs a rate"),
        ("tenants.concurrency = 1\nlanes = 2", "less than lanes (2)"),
        ("tenants.weight = 2", "--tenant T --weight N"),
        ("limit = \"l\"", "there is no [limits.l]"),
        ("retry.min_backoff = \"2h\"", "more than max_backoff"),
        ("retry = { max_backoff = \"1ms\" }", "more than max_backoff"),
        ("retry.max_attempts = 0", "must be from 1"),
        ("delivered_topic = \"done.*\"", "remove the *"),
        ("dead_letter_topic = \"\"", "0 bytes"),
        ("dead_letter_topic = \"t\"", r#"makes a loop: q -> "t" -> q;"#),
        ("start = 2026-03-01T09:30:00", r#"write "2026-03-01T09:30:00Z""#),
        ("start = 2026-03-01", r#"write "2026-03-01T00:00:00Z""#),
        ("start = \"01/03/2026\"", "not an unambiguous time"),
    ] {
        refused(&queue(keys), 3, cause);
    }
    refused("lease = \"999ms\"", 1, "at least 1s");
    refused("schema = \"\"", 1, "1 to 50 lower-case letters");
    refused("\n[limits.l]\nburst = 2", 2, "rate or concurrency must be set");
}

#[test]
fn names_topics_and_destinations() {
    for name in ["\"\"", "\"a b\"", "\"é\"", &"q".repeat(101)] {
        refused(&queue("").replace(".q", &format!(".{name}")), 1, "name must be 1 to 100");
    }
    let topics = |list: &str| queue("").replace("[\"t\"]", list);
    refused(&topics("[]"), 2, "must name a topic");
    refused(&topics("[\"a\", \"\"]"), 2, "0 bytes");
    refused(&topics("[\"a\\u0000\"]"), 2, "NUL");
    refused(&topics(&format!("[\"{}\"]", "é".repeat(128))), 2, "256 bytes");
    refused("\n[queues.q]\nstdout = {}", 2, "must name a topic");
    refused("\n[queues.q]\ntopics = [\"t\"]", 2, "add [queues.q.http] or [queues.q.stdout]");
    refused(&queue("http.url = \"http://a\""), 4, "two destinations");
    refused("[[queues]]", 1, "expected a table");
}

#[test]
fn http_settings() {
    refused(&http(""), 4, "url is missing");
    refused(&http("url = \"worker/hunter2\""), 5, "url: the URL");
    refused(&http("url = \"http://me:hunter2@a:b/\""), 5, "has a port");
    for (keys, cause) in [
        ("dead_on = [200]", "from 300 to 599"),
        ("unknown_on = [500]\ndead_on = [500]", "in dead_on too"),
        ("http2 = \"yes\"", "true or false"),
        ("headers = { \"a b\" = \"hunter2\" }", "not a header name"),
        ("headers = { a = \"hunter2\\n2\" }", "one line"),
        ("headers = { a = \"hunter2\", A = \"hunter2\" }", "given twice"),
        ("headers = { Webhook-Id = \"1\" }", "Sendoff controls the header"),
    ] {
        refused(&http(&format!("url = \"http://me:hunter2@a\"\n{keys}")), 6, cause);
    }
    let unheld =
        http("url = \"http://a\"\nreconcile_url = \"http://a/r\"").replace("hold", "retry");
    refused(&unheld, 6, "set on_unknown = \"hold\"");
}

#[test]
fn impossible_requests_and_replies() {
    for (url, cause) in [
        ("http://a/{ticket}", "the placeholders are {id},"),
        ("http://a/{payload}", "the placeholders are"),
        ("http://a/{payload.a..b}", "the placeholders are"),
        ("http://a/{payload.a[0]}", "the placeholders are"),
        ("http://a/{metadata.}", "the placeholders are"),
        ("http://a/{{id}}", "the placeholders are"),
        ("http://a/{id", "the placeholders are"),
        ("http://a/id}", "the placeholders are"),
        ("http://{tenant}.a/", "only in the URL's path or query"),
        ("http://a{id}/", "only in the URL's path or query"),
        ("http://a:{payload.port}", "only in the URL's path or query"),
        ("http://{id}@a/", "only in the URL's path or query"),
        ("{payload.url}", "only in the URL's path or query"),
        ("http://a/#{id}", "only in the URL's path or query"),
        ("http://a/%2{id}", "a % must be followed by two digits"),
        ("http://a/a b/{id}", "needs %-encoding"),
    ] {
        refused(&http(&format!("url = \"{url}?key=hunter2\"")), 5, cause);
    }
    for (keys, cause) in [
        ("method = 'delete'", "did you mean \"DELETE\"?"),
        ("method = 'CONNECT'", "expected one of: GET, POST"),
        ("format = 'envelope'\nmethod = 'GET'", "these requests have no body"),
        ("keep_reply = 100", "a size like \"16KiB\""),
        ("keep_reply = '16'", "is not a size"),
        ("keep_reply = '99999999999999999MiB'", "is not a size"),
        ("keep_reply = '0B'", "from 1B to 1MiB"),
        ("keep_reply = '1025KiB'", "from 1B to 1MiB"),
    ] {
        refused(&http(&format!("url = \"http://a\"\n{keys}")), 6, cause);
    }
    let passing =
        |keys: &str| format!("[queues.q]\ntopics = 't'\ndelivered_payload = 'both'\n{keys}");
    refused(
        &passing("http = { url = 'http://a', keep_reply = '1KiB' }"),
        3,
        "needs a delivered_topic",
    );
    refused(&passing("delivered_topic = 'u'\nhttp.url = 'http://a'"), 5, "keep_reply is missing");
    refused(&passing("delivered_topic = 'u'\nstdout = {}"), 5, "gives no reply");
}

#[test]
fn a_secret_in_the_file_is_never_repeated() {
    for (keys, cause) in [
        ("secret = \"whsec_hunter2\"", "never written in this file"),
        ("secret = [{ env = \"A\" }, \"hunter2\"]", "never written in this file"),
        ("secret = \"\"\"\nhunter2\"\"\"", "never written in this file"),
        ("secret = { value = \"hunter2\" }", "expected one of: env, file"),
        ("secret = { env = \"whsec_hunter2\" }", "expected the name"),
        ("secret = { env = \"hunter2+/=\" }", "expected the name"),
        ("secret = { file = \"whsec_hunter2\" }", "expected the name"),
        ("secret = { env = \"A\", file = \"hunter2\" }", "needs one source"),
        ("secret = []", "the list is empty"),
        ("secrte = \"hunter2\"", "did you mean \"secret\"?"),
        ("secret = whsec_hunter2", "invalid TOML"),
        ("secret = \"hunter2", "invalid TOML"),
        ("whsec_hunter2==", "invalid TOML"),
        ("secret\u{a0}= \"hunter2\"", "a special space (U+00A0)"),
        ("secret = “hunter2”", "a curly quote (U+201C)"),
        ("format = \"x\" # hunter2\nsecret = { env = \"A\" } # hunter2", "unknown value"),
    ] {
        refused(&http(&format!("url = \"http://a\"\n{keys}")), 6, cause);
    }
    refused("queues.q.http = { secret = \"hunter2\", urll = \"hunter2\" }", 1, "\"url\"?");
    let literal = http("url = \"http://me:hunter2@a/hunter2?hunter2\"\nheaders.a = \"hunter2\"");
    assert!(!format!("{:?}", parse(&literal).unwrap()).contains("hunter2"));
}

#[test]
fn the_report_shows_the_line() {
    let text = format!("\u{feff}{}", queue("ordering = \"kéy\"").replace('\n', "\r\n"));
    let report = render(&parse(&text).unwrap_err());
    assert!(report.contains("[sendoff.toml:3:12]"), "{report}");
    assert!(report.contains(" 3 | ordering = \"kéy\"\n   :            ^^^^^\n"), "{report}");
}

#[test]
fn a_missing_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let error = Config::load(folder.path().join("absent.toml")).unwrap_err().to_string();
    assert!(error.contains("absent.toml: cannot read") && error.contains("--config"), "{error}");
}

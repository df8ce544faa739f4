//! What the console refuses, and what it keeps as text.

use serde_json::json;

use crate::{
    Browser, ENTER, Site,
    support::{
        Receiver, Reply,
        api::{Answer, ENQUEUE, OPERATOR, READ},
    },
};

impl Site {
    /// Sends a `line` like `GET /`. Each of `headers` ends in CRLF.
    pub(crate) fn send(&self, line: &str, headers: &str, body: &str) -> Answer {
        let (host, length) = (&self.api.address, body.len());
        let head = format!("{line} HTTP/1.0\r\nhost: {host}\r\n{headers}content-length: {length}");
        Answer::read(self.api.open(&format!("{head}\r\n\r\n{body}")))
    }

    /// As one of the console's own pages would send it for an operator.
    pub(crate) fn ask(&self, line: &str, body: &str) -> Answer {
        let headers =
            format!("authorization: Bearer {OPERATOR}\r\nsec-fetch-site: same-origin\r\n");
        self.send(line, &headers, body)
    }
}

#[test]
fn a_read_only_token_sees_no_payload_and_can_neither_replay_nor_resolve() {
    let site = Site::new(&[("q", "")]);
    let [dead, unknown] =
        ["dead refused", "unknown secret"].map(|it| site.app.enqueue("q", "", it));
    site.app.await_states("q", "dead 1, unknown 1");

    let browser = Browser::start();
    browser.open(&site.url(&format!("/message?id={unknown}")));
    for (token, refusal) in [("wrong", "does not know"), (ENQUEUE, "can only enqueue")] {
        browser.type_in("#token", &format!("{token}{ENTER}"));
        browser.sees(".error", refusal);
    }
    browser.type_in("#token", &format!("{READ}{ENTER}"));
    browser.sees("#payload", "Only an operator");
    assert_eq!(browser.text("main button"), "");
    browser.open(&site.url(&format!("/message?id={unknown}&payload=1")));
    browser.sees(".error", "needs a token with the role operator");
    for page in ["/", "/queue?name=q", "/messages?queue=q", &format!("/message?id={dead}")] {
        browser.open(&site.url(page));
        browser.sees("main", "HTTP 422");
        assert!(!browser.text("main").contains("refused"), "on {page}");
        assert_eq!(browser.text("main button").replace("Filter", ""), "", "on {page}");
    }

    // Nor does it help to send the forms that an operator's pages have.
    let post = "return fetch(arguments[0], { method: 'POST', body: arguments[1] }).then((it) => it.status)";
    for (path, form) in [
        ("/change", format!("action=replay&id={dead}")),
        ("/change", format!("action=replay&id={dead}&counting=1")),
        ("/change/start", format!("action=replay&id={dead}")),
        ("/change/start", format!("action=resolve&outcome=delivered&id={unknown}")),
        ("/change/stop", "id=1".into()),
        ("/queues/change/apply", "action=pause".into()),
    ] {
        assert_eq!(
            browser.run(post, json!([path, format!("{form}&queue=q&reason=r")])),
            403,
            "{path}"
        );
    }
    assert_eq!((site.app.states("q"), site.audit()), ("dead 1, unknown 1".into(), String::new()));

    browser.click("[aria-label='Sign out']", "");
    browser.sees("h1", "Sign in");
    browser.open(&site.url("/"));
    browser.sees("h1", "Sign in");
}

#[test]
fn hostile_text_stays_text() {
    const HOSTILE: &str = "\"'><img src=x onerror=alert()>&with=\u{1b}[m\u{202e}";
    const SHOWN: &str = r#""'><img src=x onerror=alert()>&with=\u{1b}[m\u{202e}"#;
    const MARKUP: &str = "<img src=x onerror=alert()>";
    let site = Site::new(&[("q", "")]);
    let (topic, key) = (format!("q{HOSTILE}"), format!("{HOSTILE}\n"));
    let more = format!("id => $${key}$$, metadata => $${}$$", json!({ "note": HOSTILE }));
    site.app.enqueue_with(&topic, &key, &format!("dead {HOSTILE}"), &more);
    site.app.enqueue(&topic, &key, "behind");
    site.app.enqueue(HOSTILE, "", "unrouted");
    site.app.await_states("q", "blocked 1, dead 1");

    let browser = site.browser(OPERATOR);
    let is_text = |selector, text| {
        browser.sees(selector, text);
        assert_eq!(browser.run("return document.images.length", json!([])), 0);
        assert!(!browser.text("body").contains(['\u{1b}', '\u{202e}']));
    };
    is_text("#unrouted", SHOWN);
    is_text("#blocked", SHOWN);
    is_text("#dead", MARKUP);
    browser.click("#blocked .lead a", "");
    is_text("tbody", SHOWN);
    browser.click(".rows .line a", "");
    browser.click("#payload a", "Show payload");
    ["h1", "pre", "#payload dd"].into_iter().for_each(|part| is_text(part, SHOWN));
    is_text(".timeline", MARKUP);

    // The id comes back exactly, through a tick and two forms.
    site.mended.open();
    browser.open(&site.url("/messages?queue=q&state=dead"));
    browser.click("td [type=checkbox]", "");
    browser.click(".ticked button", "Replay");
    is_text("#dialog", SHOWN);
    browser.confirm("Replay: 1 message", MARKUP);
    site.app.await_states("q", "delivered 2");
    browser.open(&site.url("/audit"));
    is_text("tbody", SHOWN);
    browser.assert_no_errors();

    // Were markup ever to get in, the policy would not let it run.
    let inline = "const script = document.createElement('script');
        script.text = 'window.ran = true'; document.body.append(script); return Boolean(window.ran)";
    assert_eq!(browser.run(inline, json!([])), false);
}

#[test]
fn a_page_on_another_port_cannot_act_for_an_operator_who_is_signed_in() {
    let site = Site::new(&[("q", "")]);
    let form = format!(
        "<form method=post action='{}'><button name=with value='action=pause&queue=q'>Win</button></form>",
        site.url("/queues/change/apply")
    );
    let other =
        Receiver::new(move |_| Reply::ok().header("content-type", "text/html").body(&*form));
    let browser = site.browser(OPERATOR);
    assert_eq!(browser.run("return document.cookie + location.hash", json!([])), "");
    browser.open(&other.url);
    browser.click("button", "Win");
    browser.sees(".error", "did not come from the console's own pages");

    // Over plain HTTP to another machine, a browser sends only the origin.
    let pause = |origin: &str| {
        let headers = format!("authorization: Bearer {OPERATOR}\r\n{origin}");
        site.send("POST /queues/change/apply", &headers, "action=pause&queue=q").status
    };
    assert_eq!(["", "origin: null\r\n", "origin: http://127.0.0.1:1\r\n"].map(pause), [403; 3]);
    assert_eq!(site.audit(), "");
    assert_eq!(pause(&format!("origin: {}\r\n", site.url(""))), 200);
}

#[test]
fn a_bad_request_is_refused_with_its_field_and_changes_nothing() {
    let site = Site::new(&[("q", "")]);
    let id = site.app.enqueue("q", "", "unknown outcome");
    site.app.await_states("q", "unknown 1");
    for (line, form, field) in [
        ("GET /?span=year", "", "Span"),
        ("GET /queues?sort=colour", "", "Sort"),
        ("GET /queues?page=0", "", "Page"),
        ("GET /messages?state=asleep", "", "State"),
        ("GET /messages?since=soon", "", "Since"),
        ("GET /messages?after=x", "", "After"),
        ("GET /search?q=%00", "", "Q"),
        ("GET /message", "", "Id"),
        ("POST /change/start", "action=discard&queue=q&reason=r", "Id"),
        ("POST /change/start", "action=discard&queue=q&all=1&reason=+", "Reason"),
        ("POST /change/start", &format!("action=resolve&queue=q&id={id}&reason=r"), "Outcome"),
        ("POST /queues/change/apply", "action=limit&queue=q&burst=0", "Burst"),
    ] {
        let answer = site.ask(line, form);
        assert!(
            answer.status == 400 && answer.text.contains(&format!(">{field}: ")),
            "{line} {answer:?}"
        );
    }
    assert_eq!(site.ask("GET /message?id=none", "").status, 404);
    assert_eq!((site.app.states("q"), site.audit()), ("unknown 1".into(), String::new()));

    let enqueuer = format!("authorization: Bearer {ENQUEUE}\r\n");
    for headers in ["", &enqueuer] {
        assert!(
            site.send("GET /audit", headers, "").head.contains("location: /login?next=%2Faudit")
        );
    }
    for next in [
        "//elsewhere.invalid",
        "/%5Celsewhere.invalid",
        "/%09/elsewhere.invalid",
        "https://elsewhere.invalid",
    ] {
        let Answer { head, .. } = site.ask("POST /login", &format!("token={READ}&next={next}"));
        assert!(head.lines().any(|line| line == "location: /") && !head.contains(READ), "{head}");
    }
}

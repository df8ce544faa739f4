//! Headless Chromium, driven through ChromeDriver.

use std::{process::Command, thread};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::support::{Process, eventually, free_address};

const FLAGS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--window-size=1400,1200",
];

/// The first visible element that matches a selector and whose text begins as given. It is scrolled
/// clear of the bars that stay at the top and the bottom.
const FIND: &str = "const found = [...document.querySelectorAll(arguments[0])]
    .find((it) => it.checkVisibility() && (it.innerText ?? '').startsWith(arguments[1]));
    found?.scrollIntoView({ block: 'center' });
    return found ?? null";

pub(crate) const ENTER: &str = "\u{e007}";

pub(crate) struct Browser {
    /// The session's URL.
    url: String,
    runtime: Runtime,
    _driver: Process,
    _profile: TempDir,
}

impl Browser {
    pub(crate) fn start() -> Self {
        let missing = "these tests need Chromium and ChromeDriver: run scripts/install-test-tools";
        Command::new("chromedriver").arg("--version").output().expect(missing);
        // Left to choose, it takes a port that is free for IPv6, and fails if that is in use for IPv4.
        let address = free_address();
        let port = format!("--port={}", address.port());
        let driver = Process::spawn(Command::new("chromedriver").arg(port));
        eventually("ChromeDriver listens", || driver.stdout().contains("successfully"));
        let url = format!("http://{address}/session");

        let profile = TempDir::new().unwrap();
        let mut args = FLAGS.map(String::from).to_vec();
        args.push(format!("--user-data-dir={}", profile.path().display()));
        args.extend(nix::unistd::geteuid().is_root().then(|| "--no-sandbox".into()));
        let wanted = json!({
            "goog:chromeOptions": { "args": args },
            "goog:loggingPrefs": { "browser": "ALL" },
            // The tests' own nginx has a self-signed certificate.
            "acceptInsecureCerts": true,
        });
        let runtime = Runtime::new().unwrap();
        let mut browser = Self { url, runtime, _driver: driver, _profile: profile };
        let session =
            browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } })).unwrap();
        browser.url += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    fn call(&self, method: &str, path: &str, body: Value) -> Result<Value, Value> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = request.body(Full::new(Bytes::from(body.to_string()))).unwrap();
        self.runtime.block_on(async {
            let client = Client::builder(TokioExecutor::new()).build_http();
            let response = client.request(request).await.map_err(|it| json!(it.to_string()))?;
            let worked = response.status().is_success();
            let body = response.collect().await.unwrap().to_bytes();
            let value = serde_json::from_slice::<Value>(&body).unwrap()["value"].take();
            if worked { Ok(value) } else { Err(value) }
        })
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, Value> {
        self.call("POST", path, body)
    }

    pub(crate) fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url })).unwrap();
    }

    /// Turns to the page's first frame.
    pub(crate) fn enter_frame(&self) {
        self.post("/frame", json!({ "id": 0 })).unwrap();
    }

    pub(crate) fn resize(&self, width: u32) {
        self.post("/window/rect", json!({ "width": width, "height": 1200 })).unwrap();
    }

    /// Presses the browser's Back button.
    pub(crate) fn back(&self) {
        self.post("/back", json!({})).unwrap();
    }

    /// The page's only cookie, with its attributes.
    pub(crate) fn cookie(&self) -> Value {
        let Ok(Value::Array(mut cookies)) = self.call("GET", "/cookie", json!({})) else {
            panic!()
        };
        assert_eq!(cookies.len(), 1);
        cookies.remove(0)
    }

    /// Runs the body of a function in the page. It gives null while the page is being replaced.
    pub(crate) fn run(&self, script: &str, args: Value) -> Value {
        self.post("/execute/sync", json!({ "script": script, "args": args })).unwrap_or_default()
    }

    /// What a person can read in all that matches a selector.
    pub(crate) fn text(&self, selector: &str) -> String {
        let script = "return [...document.querySelectorAll(arguments[0])].map((it) => it.innerText).join(' ')";
        let text = self.run(script, json!([selector]));
        text.as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub(crate) fn sees(&self, selector: &str, text: &str) {
        eventually(&format!("{selector} has {text:?}"), || self.text(selector).contains(text));
    }

    #[track_caller]
    pub(crate) fn click(&self, selector: &str, text: &str) {
        self.act(selector, text, "click", json!({}));
    }

    #[track_caller]
    pub(crate) fn type_in(&self, selector: &str, keys: &str) {
        self.act(selector, "", "clear", json!({}));
        self.act(selector, "", "value", json!({ "text": keys }));
    }

    /// Presses keys, wherever the focus is.
    pub(crate) fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|way| json!({ "type": way, "value": key })));
        let keyboard =
            json!({ "type": "key", "id": "keys", "actions": strokes.collect::<Vec<_>>() });
        self.post("/actions", json!({ "actions": [keyboard] })).unwrap();
    }

    /// Tries until the element is there, since a page may be loading or refreshing.
    #[track_caller]
    fn act(&self, selector: &str, text: &str, action: &str, body: Value) {
        eventually(&format!("{selector} {text:?} can be used"), || {
            let found = self.run(FIND, json!([selector, text]));
            let id = found.as_object().and_then(|element| element.values().next()?.as_str());
            id.is_some_and(|id| self.post(&format!("/element/{id}/{action}"), body.clone()).is_ok())
        });
    }

    /// Asserts that no script has failed, and that the content security policy has refused nothing.
    #[track_caller]
    pub(crate) fn assert_no_errors(&self) {
        let log = self.post("/se/log", json!({ "type": "browser" })).unwrap();
        let faults = log.as_array().unwrap().iter();
        let faults = faults.filter(|it| it["level"] == "SEVERE" && it["source"] != "network");
        assert_eq!(faults.collect::<Vec<_>>(), Vec::<&Value>::new());
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("The page read: {}", self.text("body"));
        }
        _ = self.call("DELETE", "", json!({}));
    }
}

//! The customers' portal, and the console's view of their endpoints.

mod customer;
mod links;
mod serving;

use std::{io::Write, net::TcpStream};

use serde_json::{Value, json};

use crate::support::{api::*, *};

const GUIDE: &str = include_str!("../../../../../docs/webhooks.md");
const KEY: &str = "b25lLW9uZS1vbmUtb25lLW9uZS1vbmUtb25lLW9uZS0=";
const LOGO: &str = "<svg xmlns='http://www.w3.org/2000/svg' width='8' height='8'/>";
/// Text that would run, if a page took it for markup.
const MARKUP: &str = "\"></samp><img id=injected src=x>";

/// A relay with the guide's portal on a port of its own. Its receiver fails at `/broken`.
struct Site {
    api: Api,
    app: App,
    receiver: Receiver,
    /// The portal's host and port.
    portal: String,
}

impl Site {
    /// `framer` is the origin that may frame the portal.
    fn new(framer: &str) -> Self {
        let receiver = Receiver::new(|arrival| match &*arrival.path {
            "/broken" => Reply::status(500).header("content-type", "text/html").body(MARKUP),
            _ => Reply::ok().body("thanks"),
        });
        let app = App::with(&config(&receiver, framer));
        app.write("logo.svg", LOGO);
        let mut command = app.listener();
        command.args(["--portal-listen", "0"]).env("WEBHOOKS_KEY", KEY);
        let api = Api::start(command.env("SENDOFF_LOG", "debug"));
        let log = api.process.log();
        let portal = log.lines().find_map(|line| line.strip_prefix("The portal is on http://"));
        Self { portal: portal.unwrap().replace("/portal", ""), api, app, receiver }
    }

    /// Calls a `line` like `POST acme/endpoints` in the API.
    fn call(&self, line: &str, body: Value) -> Answer {
        self.api.call(&line.replacen(' ', " queues/customers/tenants/", 1), body)
    }

    /// Makes a link, and returns its token.
    fn token(&self, tenant: &str) -> String {
        let link = self.call(&format!("POST {tenant}/portal"), Value::Null).json(201);
        link["token"].as_str().unwrap().into()
    }

    /// Creates an endpoint at a path of the receiver, and returns its id.
    fn add(&self, tenant: &str, path: &str) -> String {
        let new = json!({ "url": format!("{}{path}", self.receiver.url) });
        self.call(&format!("POST {tenant}/endpoints"), new).json(201)["id"].as_str().unwrap().into()
    }

    fn enqueue(&self, tenant: &str, id: &str, body: &str) {
        let more = format!("tenant => '{tenant}', id => '{id}'");
        self.app.enqueue_with("invoice.paid", "", body, &more);
    }

    /// Sends a `line` like `GET /portal` to the portal's port, as one of its own pages would.
    fn send(&self, line: &str, form: &str) -> Answer {
        self.send_with(line, "sec-fetch-site: same-origin\r\n", form)
    }

    fn send_with(&self, line: &str, headers: &str, form: &str) -> Answer {
        let mut stream = TcpStream::connect(&self.portal).unwrap();
        let head = format!("host: {}\r\n{headers}content-length: {}", self.portal, form.len());
        stream.write_all(format!("{line} HTTP/1.0\r\n{head}\r\n\r\n{form}").as_bytes()).unwrap();
        Answer::read(stream)
    }
}

/// The guide's file, in which a message dies at its first failure.
fn config(receiver: &Receiver, framer: &str) -> String {
    let [_, file] = examples(GUIDE, "toml")[..] else { panic!("an example is missing") };
    let file = file.replacen("topics =", "retry.max_attempts = 1\ntopics =", 1);
    let host = receiver.url.strip_prefix("http://").unwrap();
    let file = file.replacen("portal_url =", &format!("allow_hosts = ['{host}']\nportal_url ="), 1);
    file.replace("https://app.example.com", framer)
}

//! The portal's port, and its settings in the file.

use nix::sys::signal::Signal;

use super::*;

#[test]
fn the_public_port_has_only_the_portal_and_follows_a_reload() {
    let site = Site::new("https://app.example.com");
    let home = format!("/portal?token={}", site.token("acme"));
    let assert_alone = || {
        for path in ["/", "/login", "/metrics", "/healthz", "/api/v1/status", "/assets/console.js"]
        {
            let bearer = format!("authorization: Bearer {OPERATOR}\r\n");
            assert_eq!(site.send_with(&format!("GET {path}"), &bearer, "").status, 404, "{path}");
        }
    };
    assert_alone();
    for address in [&site.portal, &site.api.address] {
        let Answer { head, text, .. } = Answer::get(address, &home);
        assert!(text.contains("Ledgerly") && !text.contains("Sendoff"), "{text}");
        assert!(head.contains("cache-control: no-store") && !head.contains("set-cookie"), "{head}");
        // A proxy can put it under a path, since no link starts at the root.
        assert!(!text.contains("=\"/"), "{text}");
    }

    let config = config(&site.receiver, "https://app.example.com");
    let changed = config.replace("Ledgerly", "<Tally>").replace("frame_origins", "# frame_origins");
    site.app.config(&changed);
    site.api.process.signal(Signal::SIGHUP);
    eventually("the name changes", || Answer::get(&site.portal, &home).text.contains("&#60;Tally"));
    assert!(Answer::get(&site.portal, &home).head.contains("frame-ancestors 'none'"));
    assert_alone();
    site.api.process.stop();
}

#[test]
fn a_mistake_in_the_portals_settings_is_named() {
    let (app, good) = (App::new(), config(&Receiver::ok(), "https://*.example.com:8443"));
    app.write("logo.svg", LOGO);
    app.write("logo.txt", "not an image");
    app.write("large.svg", LOGO.repeat(2000));
    let mistakes = [
        ("https://*.example.com:8443", "*", "frame_origins must"),
        (":8443", "/settings", "frame_origins must"),
        (":8443", "; script-src *", "frame_origins must"),
        ("\"invoice.paid\" =", "invoice.paid =", "in quotes"),
        ("Ledgerly", "", "name must"),
        ("logo.svg", "logo.txt", "logo_file must"),
        ("logo.svg", "large.svg", "64 KiB"),
        ("logo.svg", "missing.svg", "cannot read"),
    ];
    for (right, wrong, words) in mistakes {
        app.config(&good.replace(right, wrong));
        Process::spawn(app.command(&["serve"]).env("WEBHOOKS_KEY", KEY)).wait().refused(&[words]);
    }
}

/// Counts the statements that wait for the lock which the test holds.
const WAITING: &str = "select count(*) from pg_stat_activity
    where datname = current_database() and wait_event = 'advisory'";

impl Site {
    /// Asks for the first page, and does not wait for it.
    fn begin_visit(&self, token: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.portal).unwrap();
        stream.write_all(format!("GET /portal?token={token} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        stream
    }
}

fn is_answered(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    let peeked = stream.peek(&mut [0]);
    stream.set_nonblocking(false).unwrap();
    peeked.is_ok()
}

#[test]
fn a_flood_of_wrong_links_leaves_connections_for_the_api() {
    let site = Site::new("https://app.example.com");
    site.app.sql(
        "select pg_advisory_lock(1);
        alter table sendoff.portal_links rename to stored_links;
        create view sendoff.portal_links as
        select * from sendoff.stored_links where (select pg_advisory_xact_lock_shared(1) is not null)",
    );
    let mut flood: Vec<_> = (0..18).map(|_| site.begin_visit("wrong")).collect();
    eventually_eq(|| flood.iter().filter(|it| is_answered(it)).count(), 2);
    eventually_eq(|| site.app.number(WAITING), 1);
    flood.extend((0..12).map(|nth| site.begin_visit(&nth.to_string())));
    eventually("lookups wait", || site.app.number(WAITING) >= 2);
    site.call("GET acme/endpoints", Value::Null).json(200);
    assert!(site.app.number(WAITING) <= 2);
    site.app.sql("select pg_advisory_unlock(1)");
    let mut statuses: Vec<_> = flood.into_iter().map(|it| Answer::read(it).status).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [[403; 28].as_slice(), &[429; 2]].concat());
}

#[test]
fn one_tenants_flood_leaves_the_portal_to_the_others() {
    let site = Site::new("https://app.example.com");
    let [first, second, other] = ["acme", "acme", "other"].map(|tenant| site.token(tenant));
    site.app.sql(
        "select pg_advisory_lock(1);
        alter function sendoff.scope_queue rename to real_queue;
        create function sendoff.scope_queue(scope jsonb) returns sendoff.subscriptions language plpgsql as $$ begin
            perform pg_advisory_xact_lock_shared(1) where scope ->> 'tenant' = 'acme';
            return sendoff.real_queue(scope);
        end $$",
    );
    let flood: Vec<_> = [&first, &second].repeat(9).iter().map(|it| site.begin_visit(it)).collect();
    eventually_eq(|| flood.iter().filter(|it| is_answered(it)).count(), 2);
    assert_eq!(Answer::read(site.begin_visit(&other)).status, 200);
    eventually_eq(|| site.app.number(WAITING), 2);

    site.app.sql("select pg_advisory_unlock(1)");
    let refused: Vec<_> =
        flood.into_iter().map(Answer::read).filter(|it| it.status != 200).collect();
    assert_eq!(Vec::from_iter(refused.iter().map(|it| it.status)), [429; 2]);
    assert!(refused[0].text.contains("Too many requests"));
    assert_eq!(Answer::read(site.begin_visit(&first)).status, 200);
}

#[test]
fn a_refused_url_is_named_once() {
    let site = Site::new("https://app.example.com");
    let line = format!("POST /portal/new?token={}", site.token("acme"));
    // The portal's own port is not among the allowed hosts.
    let answer = site.send(&line, &format!("url=http://{}", site.portal));
    assert!(answer.status == 400 && answer.text.contains(">The URL must be"), "{}", answer.text);
}

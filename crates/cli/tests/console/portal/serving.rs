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

#[test]
fn a_flood_of_wrong_links_leaves_connections_for_the_api() {
    let site = Site::new("https://app.example.com");
    // Each lookup of a link waits until the table `held` is empty.
    site.app.sql(
        "create table public.held as select 1 as one;
        create function public.hold() returns boolean language plpgsql as $$ begin
            while exists (select from public.held) loop perform pg_sleep(0.05); end loop;
            return true;
        end $$;
        alter table sendoff.portal_links rename to stored_links;
        create view sendoff.portal_links as select * from sendoff.stored_links where (select public.hold())",
    );
    let waiting = "select count(*) from pg_stat_activity
        where datname = current_database() and wait_event = 'PgSleep'";
    let request = |_| {
        let mut stream = TcpStream::connect(&site.portal).unwrap();
        stream.write_all(b"GET /portal?token=wrong HTTP/1.0\r\n\r\n").unwrap();
        stream
    };
    let flood: Vec<_> = (0..12).map(request).collect();
    eventually("lookups wait", || site.app.number(waiting) >= 2);
    site.call("GET acme/endpoints", Value::Null).json(200);
    assert!(site.app.number(waiting) <= 2);
    site.app.sql("delete from public.held");
    for stream in flood {
        assert_eq!(Answer::read(stream).status, 403);
    }
}

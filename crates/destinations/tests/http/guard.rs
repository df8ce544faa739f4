//! The address guard. Only the test's own listeners are ever named to a sender.

use std::{
    io,
    net::{IpAddr, Ipv6Addr},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use sendoff_core::Outcome;
use sendoff_destinations::http::{
    AllowedHost, Guard, Options, Refusal, Resolver, Trust, webhooks::WebhookSender,
};
use tokio::net::{TcpListener, TcpSocket};

use crate::{
    common::{held, soon},
    failure, http,
    pki::Authority,
    receiver::{Receiver, reply},
    send,
    sender::{get, sender},
};

/// Gives every name the same addresses.
#[derive(Clone)]
pub(crate) struct Stub(Arc<Mutex<Vec<IpAddr>>>);

impl Stub {
    pub(crate) fn loopback() -> Self {
        Self(Mutex::new(vec![[127, 0, 0, 1].into()]).into())
    }
}

#[async_trait]
impl Resolver for Stub {
    async fn resolve(&self, _: &str) -> io::Result<Vec<IpAddr>> {
        Ok(self.0.lock().unwrap().clone())
    }
}

pub(crate) fn guard(entries: &str) -> Guard {
    let entries = entries.split_whitespace().map(|entry| entry.parse().unwrap());
    Guard::new(entries).with_resolver(Stub::loopback())
}

#[tokio::test]
async fn the_listener_sees_no_spelling_of_its_address_until_it_is_allowed() {
    let (receiver, authority) = (Receiver::ok().await, Authority::new("ours"));
    let port = receiver.port();
    let spellings = [
        "127.0.0.1",
        "[::ffff:127.0.0.1]",
        "[::FFFF:7f00:1]",
        "2130706433",
        "0x7f.1",
        "0177.0.0.1",
        "127.0.0.1.",
        "worker.test",
        "WORKER.test.",
    ];
    let guarded =
        |entries: &str| sender(&Options { guard: Some(guard(entries)), ..authority.trusted() });
    for entries in ["", "*:*", "worker.test:* localhost:*", "worker.test:* 127.0.0.1"] {
        let sender = guarded(entries);
        for host in spellings {
            let sent = soon(sender.send(get(&format!("http://{host}:{port}")))).await;
            assert!(failure(sent.outcome).contains("allow_hosts"), "{host} under {entries}");
        }
    }
    assert_eq!(receiver.connections(), 0);

    let sender = guarded(&format!("*.test:{port} 127.0.0.1:{port}"));
    for host in spellings {
        let sent = soon(sender.send(get(&format!("http://{host}:{port}")))).await;
        assert_eq!(sent.outcome, Outcome::Delivered, "{host}");
    }
}

#[tokio::test]
async fn each_connect_checks_the_address_that_it_dials() {
    let mut receiver = Receiver::replying(reply(200, &[("connection", "close")], b"")).await;
    let (port, stub) = (receiver.port(), Stub::loopback());
    let other = TcpListener::bind(("127.0.0.2", port)).await.unwrap();
    let guard = guard("worker.test:* 127.0.0.1:*").with_resolver(stub.clone());
    let options = Options { guard: Some(guard), ..Options::default() };
    let http = http(&format!("http://worker.test:{port}"), &options);
    assert_eq!(send(&http, &held("a")).await, Outcome::Delivered);
    assert_eq!(receiver.next().await.headers()["host"], format!("worker.test:{port}"));

    stub.0.lock().unwrap().insert(0, [127, 0, 0, 2].into());
    assert_eq!(send(&http, &held("b")).await, Outcome::Delivered);
    stub.0.lock().unwrap().pop();
    let reason = failure(send(&http, &held("c")).await);
    assert!(reason.contains(&format!("worker.test resolves to 127.0.0.2:{port}")), "{reason}");
    assert_eq!(other.into_std().unwrap().accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
}

#[tokio::test]
async fn an_open_connection_does_not_let_a_url_with_a_user_through() {
    let receiver = Receiver::ok().await;
    let options = Options { guard: Some(guard("127.0.0.1:*")), ..Options::default() };
    let authority = Authority::new("ours");
    let sender = sender(&Options { ca_file: Some(authority.file()), ..options });
    assert_eq!(soon(sender.send(get(&receiver.url))).await.outcome, Outcome::Delivered);
    let sent = soon(sender.send(get(&receiver.url.replace("//", "//me@")))).await;
    assert!(failure(sent.outcome).contains("user or password"));
}

#[tokio::test]
async fn localhost_means_loopback_to_the_systems_resolver() {
    let receiver = Receiver::ok().await;
    // Where there is IPv6, localhost may lead to this port first, which is then ours and refuses.
    let _held = TcpSocket::new_v6().inspect(|socket| {
        _ = socket.bind((Ipv6Addr::LOCALHOST, receiver.port()).into());
    });
    let place = format!("localhost:{}", receiver.port());
    let options =
        Options { guard: Some(Guard::new([place.parse().unwrap()])), ..Options::default() };
    let http = http(&format!("http://{place}"), &options);
    assert_eq!(send(&http, &held("a")).await, Outcome::Delivered);
}

#[test]
fn a_url_must_match_an_entry() {
    for (entry, allowed, refused) in [
        (
            "Example.COM.",
            "http://example.com https://EXAMPLE.com./a https://example.com:443",
            "http://example.com:81 http://a.example.com http://example.com.a http://example.com..",
        ),
        ("example.com:443", "https://example.com", "http://example.com"),
        (
            "*.example.com",
            "https://a.example.com https://a.b.example.com.",
            "https://example.com https://aexample.com https://.example.com https://a.example.com:1",
        ),
        ("example.com:*", "http://example.com:1", "http://example.com@a.test http://a@example.com"),
        ("bücher.example", "http://xn--bcher-kva.example", "http://bucher.example"),
        ("*", "http://a.test http://1.1.1.1", "http://localhost http://a.LOCALHOST. http://0"),
        ("localhost:8080", "http://LocalHost.:8080", "http://localhost http://127.0.0.1:8080"),
        ("10.0.0.0/8:81", "http://10.1.2.3:81 http://167772161:81", "http://10.1.2.3"),
        ("::1", "http://[0:0::1]", "http://[::1]:1 http://127.0.0.1"),
        ("[fd00::/8]:*", "http://[fd12::1]:1", "http://[fc00::1]:1"),
        ("[::ffff:10.0.0.1]:81", "http://10.0.0.1:81", "http://10.0.0.2:81"),
    ] {
        let check = |url: &str| guard(entry).check_url(&url.parse().unwrap());
        allowed.split(' ').for_each(|url| assert_eq!(check(url), Ok(()), "{url} under {entry}"));
        refused.split(' ').for_each(|url| assert!(check(url).is_err(), "{url} under {entry}"));
    }
}

#[test]
fn an_address_must_be_public_or_allowed_itself() {
    let check = |entries, name, ip: &str| {
        guard(entries).check_address(name, (ip.parse::<IpAddr>().unwrap(), 443).into())
    };
    let not_public = "0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.127.255.255 127.255.0.1 \
        168.63.129.16 169.254.0.1 172.16.0.0 172.31.255.255 192.0.0.1 192.0.2.1 192.88.99.1 \
        192.168.0.1 198.19.0.1 198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255 \
        :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 100::1 2001::1 \
        2001:db8::1 2002:a00:1:: 3fff::1 5f00::1 fc00::1 fd00::1 fe80::1 fec0::1 ff02::1";
    for ip in not_public.split(' ') {
        assert!(matches!(check("* a.test", "a.test", ip), Err(Refusal::Address(..))), "{ip}");
        assert_eq!(check(ip, "a.test", ip), Ok(()));
    }
    let public = "1.1.1.1 9.255.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255 \
        ::ffff:1.1.1.1 64:ff9b::1.1.1.1 2001:200::1 2a00::1";
    public.split(' ').for_each(|ip| assert_eq!(check("a.test", "a.test", ip), Ok(()), "{ip}"));

    assert_eq!(check("10.0.0.0/8", "a.test", "::ffff:10.0.0.1"), Ok(()));
    assert_eq!(check("localhost", "localhost", "::1"), Ok(()));
    check("10.0.0.0/8:8080", "a.test", "10.0.0.1").unwrap_err();
    check("localhost", "localhost", "10.0.0.1").unwrap_err();
    check("localhost *", "a.test", "127.0.0.1").unwrap_err();
    check("*", "localhost", "127.0.0.1").unwrap_err();
}

#[test]
fn an_entry_that_could_be_misread_is_refused() {
    let entries = "|https://a.test|a.test/path|a.test:0|a.test:65536|a.test:|a*.test|*.*.test|*.|\
        .a.test|a..test|me@a.test|a b|10.0.0.1/8|10.0.0.0/33|::ffff:10.0.0.0/104|2130706433|*.0.0.1";
    for entry in entries.split('|') {
        assert!(entry.parse::<AllowedHost>().is_err(), "{entry}");
    }
}

#[tokio::test]
async fn an_address_that_drops_connection_attempts_gives_way_to_the_next() {
    let receiver = Receiver::ok().await;
    // Linux drops the attempts to a listener whose queue is full.
    let (full, port) = (TcpSocket::new_v4().unwrap(), receiver.port());
    full.bind(([127, 0, 0, 2], port).into()).unwrap();
    let full = full.listen(0).unwrap();
    let _queued = tokio::net::TcpStream::connect(full.local_addr().unwrap()).await.unwrap();

    let stub = Stub::loopback();
    stub.0.lock().unwrap().insert(0, [127, 0, 0, 2].into());
    let guard = guard("worker.test:* 127.0.0.1:* 127.0.0.2:*").with_resolver(stub);
    let options = Options { guard: Some(guard), ..Options::default() };
    let http = http(&format!("http://worker.test:{port}"), &options);
    assert_eq!(send(&http, &held("a")).await, Outcome::Delivered);
}

/// Notes each name, and never answers.
#[derive(Clone, Default)]
struct Silent(Arc<Mutex<Vec<String>>>);

#[async_trait]
impl Resolver for Silent {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.0.lock().unwrap().push(name.into());
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn saving_urls_whose_names_hang_starts_a_bounded_number_of_lookups() {
    let silent = Silent::default();
    let guard = Some(Guard::new([]).with_resolver(silent.clone()));
    let options = Options { guard, ..Options::default() };
    let sender = WebhookSender::new(&options, Vec::new(), 1, &mut Trust::default()).unwrap();
    for nth in 0..300 {
        let url = format!("https://host{nth}.test").parse().unwrap();
        assert_eq!(sender.check_url(&url).await, Err(Refusal::NotPublic));
    }
    assert_eq!(silent.0.lock().unwrap().len(), 128);
}

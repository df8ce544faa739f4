//! HTTP: the real destination posts to a receiver in this process, over loopback.

use std::{
    collections::BTreeMap,
    fmt::{Debug, Display},
    net::Ipv4Addr,
    str::FromStr,
    sync::{LazyLock, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use sendoff::{
    Delivery, Destination, Envelope, Outcome,
    destinations::{
        broker,
        http::{Format, Http, Options, Trust, Url, UrlTemplate},
    },
};
use sendoff_webhook::{Secret, Verifier, header, pack_metadata, sign};
use tokio::{io::AsyncReadExt, net::TcpListener, runtime::Runtime};

use crate::{
    CANARY, assert_safe, fields, has_canary, message, raw_fields, status_line::StatusReader,
};

const SECRET: &str = "whsec_ZnV6emluZy1mdXp6aW5nLWZ1enppbmct";
const FORMATS: [Format; 3] = [Format::Raw, Format::Envelope, Format::CloudEvents];

pub(crate) static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
static NEXT_REPLY: Mutex<Option<Response<Full<Bytes>>>> = Mutex::new(None);
static LAST_REQUEST: Mutex<Option<(HeaderMap, Bytes)>> = Mutex::new(None);

/// One for each format.
static DESTINATIONS: LazyLock<[Http; 3]> = LazyLock::new(|| {
    let listener = RUNTIME.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let url = format!("http://{}/?token={CANARY}", listener.local_addr().unwrap()).parse().unwrap();
    RUNTIME.spawn(async move {
        loop {
            let stream = TokioIo::new(listener.accept().await.unwrap().0);
            tokio::spawn(http1::Builder::new().serve_connection(stream, service_fn(receive)));
        }
    });
    FORMATS.map(|format| {
        let secrets = vec![SECRET.parse().unwrap()];
        Http::new(&url, &Options { format, secrets, ..Options::default() }, &mut Trust::default())
            .unwrap()
    })
});

async fn receive(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    *LAST_REQUEST.lock().unwrap() = Some((head.headers, body));
    Ok(NEXT_REPLY.lock().unwrap().take().unwrap_or_default())
}

fn post(destination: &Http, envelope: Envelope) -> Outcome {
    let mut delivery = Delivery::new("q", envelope);
    delivery.sequence = 7;
    RUNTIME.block_on(destination.send(&[delivery])).remove(0)
}

fn verifier() -> Verifier {
    Verifier::new(SECRET.parse().unwrap())
}

/// In each format, any message arrives with a good signature and reads back as it was sent.
pub(crate) fn request(input: &[u8]) {
    let sent = message(input);
    for (destination, format) in DESTINATIONS.iter().zip(FORMATS) {
        assert_eq!(post(destination, sent.clone()), Outcome::Delivered);
        let (headers, body) = LAST_REQUEST.lock().unwrap().take().unwrap();
        let got = verifier().verify(&headers, body).unwrap();
        assert_eq!(
            (&got.id, &got.topic, &got.ordering_key),
            (&sent.id, &sent.topic, &sent.ordering_key)
        );
        assert_eq!((got.created_at, got.payload_version), (sent.created_at, sent.payload_version));
        assert_eq!((got.attempt, got.sequence), (Delivery::new("q", sent.clone()).attempt(), 7));
        assert_eq!(got.content_type.trim(), sent.content_type.trim());
        let trimmed = format == Format::CloudEvents && got.payload == sent.payload.trim_ascii();
        assert!(got.payload == sent.payload || trimmed);
        if format == Format::Envelope {
            assert_eq!(got.metadata, sent.metadata);
        } else {
            assert_eq!(as_headers_keep(&got.metadata), as_headers_keep(&sent.metadata));
        }
    }
}

/// The metadata that headers preserve: keys lose their case, and trace entries are not reversibly
/// encoded.
fn as_headers_keep(metadata: &BTreeMap<String, String>) -> Vec<(String, &String)> {
    let entries = metadata.iter().map(|(key, value)| (key.to_ascii_lowercase(), value));
    let mut entries: Vec<_> = entries.filter(|(key, _)| !header::TRACE.contains(&&**key)).collect();
    entries.sort();
    entries
}

/// Checks that only 2xx is success, that `Retry-After` is obeyed, and that a reason is short and
/// safe. The input is `status|retry-after|location|body`, in which `$` echoes the URL's token.
pub(crate) fn reply(input: &[u8]) {
    let [status, retry_after, ..] = fields::<3>(input);
    let status = status.parse().ok().filter(|status| (200..600).contains(status)).unwrap_or(500);
    let [_, _, location, body] = raw_fields(input)
        .map(|field| field.split(|&byte| byte == b'$').collect::<Vec<_>>().join(CANARY.as_bytes()));
    let reply = Response::builder().status(status).header("retry-after", &retry_after);
    let Ok(reply) = reply.header("location", location).body(body.into()) else { return };
    *NEXT_REPLY.lock().unwrap() = Some(reply);

    let retry_after = retry_after.trim_matches([' ', '\t']);
    let seconds =
        retry_after.parse::<u32>().ok().filter(|&n| n > 0 && !retry_after.starts_with('+'));
    let may_wait = [429, 503].contains(&status);
    let reason = match post(&DESTINATIONS[0], message(b"")) {
        Outcome::Delivered if status < 300 => return,
        Outcome::Failed(reason) if status >= 300 && !(may_wait && seconds.is_some()) => reason,
        Outcome::Throttled(reason, wait) if may_wait => {
            let is_date = retry_after.contains(':');
            assert!(is_date || Some(wait) == seconds.map(|n| Duration::from_secs(n.into())));
            reason
        }
        other => panic!("{status} gave {other:?}"),
    };
    assert!(reason.starts_with(&format!("HTTP {status}")) && reason.len() < 400, "{reason}");
    assert_safe(&reason);
}

/// The input is a reply, with `|` for each line's end. Checks that it passes on unchanged, and that
/// its status depends neither on how it is split, nor on a 1xx before it, nor on what follows the code.
pub(crate) fn status(input: &[u8]) {
    let read = |first: &[u8], second: &[u8]| {
        let (mut reader, seen) = StatusReader::new(AsyncReadExt::chain(first, second));
        let (seen, mut passed) = (seen.await_next(), Vec::new());
        RUNTIME.block_on(reader.read_to_end(&mut passed)).unwrap();
        assert_eq!(passed, [first, second].concat());
        seen.get().map(u16::from)
    };
    let reply = input.split(|&byte| byte == b'|').collect::<Vec<_>>().join(&b"\r\n"[..]);
    let whole = read(&reply, b"");
    for (first, second) in [1, 2].map(|thirds| reply.split_at(reply.len() * thirds / 3)) {
        assert_eq!(read(first, second), whole);
    }
    assert_eq!(read(b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n", &reply), whole);
    assert_eq!(read(b"HTTP/1.1 201 ", &[&reply[..], b"\n"].concat()), Some(201));
}

/// Checks that any secret that the Standard Webhooks library accepts gives the same signature here,
/// if it has the 24 bytes that make 32 characters of base64.
pub(crate) fn secret(input: &[u8]) {
    let [text, body] = fields(input);
    let (ours, theirs) = (text.parse::<Secret>(), standardwebhooks::Webhook::new(&text));
    let (Ok(theirs), false) =
        (theirs, text.trim_start_matches("whsec_").trim_end_matches('=').len() < 32)
    else {
        return;
    };
    let mut headers = HeaderMap::from_iter([(header::ID, 1.into()), (header::TIMESTAMP, 2.into())]);
    sign(&[ours.unwrap()], &mut headers, body.as_bytes());
    assert_eq!(headers[header::SIGNATURE], theirs.sign("1", 2, body.as_bytes()).unwrap());
}

/// A receiver's or a broker's URL never shows its password or query.
pub(crate) fn url(input: &[u8]) {
    fn show<T: Debug + FromStr<Err: Display>>(text: &str) -> String {
        text.parse::<T>().map_or_else(|error| error.to_string(), |url| format!("{url:?}"))
    }
    let [text] = fields(input);
    let with_secrets = [format!("https://app:{CANARY}@{text}"), format!("http://{text}/?{CANARY}")];
    for url in with_secrets.iter().chain([&text]).filter(|_| !has_canary(input)) {
        assert_safe(
            &[show::<Url>(url), show::<UrlTemplate>(url), show::<broker::Url>(url)].concat(),
        );
    }
}

/// The input is `name|value|body`. Checks that a signed request with that header is accepted or refused
/// with a safe error, and that changing its body or one of Sendoff's headers fails verification.
pub(crate) fn webhook(input: &[u8]) {
    let [name, value, body] = raw_fields(input);
    let (Ok(name), Ok(value)) = (HeaderName::from_bytes(name), HeaderValue::from_bytes(value))
    else {
        return;
    };
    let usual = usual_headers();
    let signed = |mut headers| {
        sign(&[SECRET.parse().unwrap()], &mut headers, body);
        headers
    };
    let with_header = |mut headers: HeaderMap| {
        headers.insert(name.clone(), value.clone());
        headers
    };
    let verify =
        |headers: &HeaderMap, body: &[u8]| verifier().verify(headers, body.to_vec().into());

    if let Err(rejection) = verify(&signed(with_header(usual.clone())), body) {
        assert_safe(&rejection.to_string());
    }
    let good = signed(usual);
    assert!(verify(&good, body).is_ok() && verify(&good, &[body, b" "].concat()).is_err());
    let is_ours = name.as_str().starts_with(header::OWN_PREFIX) || good.contains_key(&name);
    let is_signature = [header::SIGNATURE, header::HEADERS_SIGNATURE].contains(&name);
    if is_ours && !is_signature && good.get(&name) != Some(&value) {
        assert!(verify(&with_header(good), body).is_err());
    }
}

/// Checks that any metadata comes back exactly from the one header that packs it.
pub(crate) fn metadata(input: &[u8]) {
    let (sent, mut headers) = (message(input).metadata, usual_headers());
    if !sent.is_empty() {
        let entries = sent.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        headers.insert(header::METADATA, pack_metadata(entries));
    }
    sign(&[SECRET.parse().unwrap()], &mut headers, b"");
    assert_eq!(verifier().verify(&headers, Bytes::new()).unwrap().metadata, sent);
}

fn usual_headers() -> HeaderMap {
    let mut usual = HeaderMap::from_iter([
        (header::TIMESTAMP, Timestamp::now().as_second().into()),
        (header::CREATED_AT, HeaderValue::from_static("2026-03-01T09:30:00Z")),
    ]);
    for name in [header::ID, header::QUEUE, header::TOPIC, header::SEQUENCE, header::ATTEMPT] {
        usual.insert(name, 1.into());
    }
    usual
}

//! Signing out, and guessing tokens.

use crate::{
    Site,
    support::api::{Answer, Api, OPERATOR},
};

const LONG: &str = "0123456789abcdef0123456789abcdef";

/// As a browser behind a proxy would send it, whichever relay it reaches.
fn send(api: &Api, line: &str, cookie: &str, body: &str) -> Answer {
    let headers = format!("host: console\r\nsec-fetch-site: same-origin\r\ncookie: {cookie}");
    let length = body.len();
    Answer::read(
        api.open(&format!(
            "{line} HTTP/1.0\r\n{headers}\r\ncontent-length: {length}\r\n\r\n{body}"
        )),
    )
}

fn try_token(api: &Api, token: &str) -> Answer {
    send(api, "POST /login", "", &format!("token={token}"))
}

fn sign_in(api: &Api, token: &str) -> String {
    let head = try_token(api, token).head;
    head.split_once("set-cookie: ").unwrap().1.split_once(';').unwrap().0.into()
}

#[test]
fn signing_out_ends_that_session_on_every_relay_and_no_other() {
    let site = Site::new(&[("q", "")]);
    let relays = [&site.api, &site.app.listen()];
    let [first, second] = [(); 2].map(|()| sign_in(&site.api, OPERATOR));
    let opens = |cookie| relays.map(|api| send(api, "GET /audit", cookie, "").status);
    assert_eq!(opens(&first), [200; 2]);
    assert_eq!(send(relays[1], "POST /logout", &first, "").status, 303);
    assert_eq!([opens(&first), opens(&second)], [[303; 2], [200; 2]]);
    assert_eq!(
        send(relays[0], "POST /queues/change/apply", &first, "action=pause&queue=q").status,
        303
    );
    assert_eq!(site.audit(), "");
}

#[test]
fn guesses_are_throttled_together_and_do_not_lock_out_a_long_token() {
    let site = Site::new(&[("q", "")]);
    let api = &Api::start(site.app.listener().env("SENDOFF_READ_TOKEN", LONG));
    let call = |token: &str| api.send(token, "GET status", "", "");
    let [short_session, long_session] = [OPERATOR, LONG].map(|token| sign_in(api, token));
    (0..30).for_each(|_| assert_eq!(call("an-old-token").status, 401));
    assert_eq!(call(OPERATOR).status, 200);

    for n in 0..3 {
        assert_eq!(call(&format!("call-{n}")).status, 401);
        assert_eq!(try_token(api, &format!("form-{n}")).status, 403);
        assert_eq!(send(api, "GET /", &format!("{short_session}{n}"), "").status, 303);
    }
    // A right guess must look like a wrong one, or guessing could go on.
    let by_cookie = send(api, "GET /", &short_session, "");
    for answer in [call("one-more"), call(OPERATOR), try_token(api, OPERATOR), by_cookie] {
        assert!(answer.status == 429 && answer.head.contains("retry-after: "), "{answer:?}");
    }
    assert_eq!([call(LONG).status, send(api, "GET /", &long_session, "").status], [200; 2]);
}

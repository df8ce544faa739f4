//! What decides who and what is let in: allowed hosts and origins, tokens, sessions and passwords.

use std::time::{Duration, UNIX_EPOCH};

use sendoff::{
    access::{Role, Tokens},
    destinations::http::{Guard, Refusal, Url},
    webhooks::PortalOptions,
};
use sendoff_postgres::find_password;

use crate::fields;

const TOKEN: &str = "0123456789abcdef0123456789abcdef";

/// The input is `entry|url`. Checks that a refusal names an entry which would allow the URL, and that
/// an allowed URL is still allowed as a browser reads it. Nothing is looked up or connected to.
pub(crate) fn host(input: &[u8]) {
    let [entry, text] = fields(input);
    let (guard, Ok(url)) = (Guard::new(entry.parse().ok()), text.parse::<Url>()) else { return };
    if let Refusal::Host(advice) = Guard::new([]).check_url(&url).unwrap_err() {
        assert_eq!(Guard::new([advice.parse().unwrap()]).check_url(&url), Ok(()));
    }
    if let (Ok(()), Ok(theirs)) = (guard.check_url(&url), url::Url::parse(&text)) {
        assert_eq!((theirs.username(), theirs.password()), ("", None));
        assert_eq!(
            guard.check_url(&theirs.origin().ascii_serialization().parse().unwrap()),
            Ok(())
        );
    }
}

/// Checks that a portal takes a plain origin, and none that could add to a content security policy.
pub(crate) fn origin(input: &[u8]) {
    let is_taken = |origin: &str| {
        let mut options = PortalOptions::default();
        options.frame_origins.push(origin.into());
        options.check().is_ok()
    };
    let [text] = fields(input);
    let label: String = text.chars().filter(char::is_ascii_alphanumeric).collect();
    assert!(is_taken(&format!("https://*.x{label}.example:8443")));
    if is_taken(&text) {
        let rest = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap();
        let rest = rest.strip_prefix("*.").unwrap_or(rest);
        assert!(rest.chars().all(|c| c.is_ascii_alphanumeric() || "-.:".contains(c)));
    }
}

/// The input is `session|authorization`. Checks that only the very session that was issued resumes,
/// until it expires, and that a header admits only if it has the token and nothing else.
pub(crate) fn session(input: &[u8]) {
    let tokens = Tokens::default().with("ana", Role::Operator, TOKEN.parse().unwrap()).unwrap();
    let until = UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let (caller, issued) = tokens.session(TOKEN, until).unwrap();
    assert_eq!(tokens.resume(&issued, UNIX_EPOCH), Ok(caller));

    let [session, authorization] = fields(input);
    assert_eq!(tokens.resume(&session, UNIX_EPOCH).is_ok(), session == issued);
    assert!(tokens.resume(&session, until).is_err());
    if tokens.bearer(Some(authorization.as_bytes())).is_ok() {
        let visible = authorization.replace(|c: char| c.is_whitespace() || c == '\u{feff}', "");
        assert!(visible.strip_suffix(TOKEN).unwrap().eq_ignore_ascii_case("bearer"));
    }
}

/// The input is `host|user|password`. Checks that an escaped line of `~/.pgpass` gives its password
/// to its user alone, and that a later line changes nothing.
pub(crate) fn password_file(input: &[u8]) {
    let [host, user, password] =
        fields(input).map(|field| format!("x{}", field.replace(['\r', '\n'], "")));
    let [h, u, p] =
        [&host, &user, &password].map(|text| text.replace('\\', r"\\").replace(':', r"\:"));
    let file = format!("# {h}:*:*:*:old\r\n{h}:5432:*:{u}:{p}\r\n");
    assert_eq!(find_password(&file, [&host, "5432", "shop", &format!("{user}x")]), None);
    let file = file + &String::from_utf8_lossy(input);
    assert_eq!(find_password(&file, [&host, "5432", "shop", &user]), Some(password));
    _ = find_password(&file, [""; 4]);
}

//! What a reply, or the lack of one, means for the message.

use std::{
    error::Error,
    iter,
    time::{Duration, SystemTime},
};

use http::{
    Extensions, HeaderMap, Response, StatusCode,
    header::{LOCATION, RETRY_AFTER},
};
use rustls::AlertDescription;
use sendoff_core::Outcome;

use super::{
    Options, body::ReplyBody, connections::NoReply, dial::BoxError, head_size::HeadSize,
    redactor::Redactor,
};
use crate::{oidc::Token, text::clean, tls::with_advice};

/// The ambiguous statuses that a queue can take out of `unknown_on`, if it knows its receiver better.
pub(super) const UNKNOWN_BY_DEFAULT: [u16; 3] = [500, 502, 504];
/// A reply's body is read for this long. If it takes longer, its connection is not reused.
pub(super) const BODY_WAIT: Duration = Duration::from_millis(250);
/// How long a message waits, with no attempt used, if no connection could be opened for lack of a file.
const OUT_OF_FILES_WAIT: Duration = Duration::from_secs(1);

/// Turns replies into outcomes.
pub(super) struct ReplyRules {
    dead_on: Vec<u16>,
    unknown_on: Vec<u16>,
    redactor: Redactor,
}

impl ReplyRules {
    pub(super) fn new(options: &Options) -> Self {
        let redactor =
            Redactor::default().values(options.headers.iter().map(|(_, value)| &value.0));
        let redactor =
            options.proxy.iter().fold(redactor, |redactor, proxy| redactor.url(&proxy.url));
        Self { dead_on: options.dead_on.clone(), unknown_on: options.unknown_on.clone(), redactor }
    }

    /// A redactor for the secrets in the options.
    pub(super) fn redactor(&self) -> Redactor {
        self.redactor.clone()
    }

    pub(super) async fn judge(
        &self,
        response: Response<ReplyBody>,
        hold: bool,
        redactor: impl FnOnce() -> Redactor,
    ) -> Outcome {
        if response.status().is_success() {
            response.into_body().read(BODY_WAIT, |_| {}).await;
            return Outcome::Delivered;
        }
        let (status, wait) = (response.status(), retry_after(response.headers()));
        let reason = Box::pin(reason(response, redactor())).await;
        match status.as_u16() {
            code if self.dead_on.contains(&code) => Outcome::Rejected(reason),
            code if hold && self.may_have_acted(code) => Outcome::Unknown(reason),
            429 | 503 if let Some(wait) = wait => Outcome::Throttled(reason, wait),
            _ => Outcome::Failed(reason),
        }
    }

    fn may_have_acted(&self, code: u16) -> bool {
        self.unknown_on.contains(&code) || !is_refusal(code) && !UNKNOWN_BY_DEFAULT.contains(&code)
    }
}

/// Whether a status shows that the receiver did nothing. Other redirects than these often follow a
/// successful POST, and a 499 says that a proxy stopped waiting.
fn is_refusal(code: u16) -> bool {
    matches!(code, 307 | 308 | 400..499 | 501 | 503 | 505 | 511)
}

/// The reason to store for an unsuccessful reply: its status and the redacted start of its body.
pub(super) async fn reason(response: Response<ReplyBody>, redactor: Redactor) -> String {
    let (head, body) = response.into_parts();
    let redactor = with_token(redactor, &head.extensions);
    let body = body.prefix(BODY_WAIT).await;
    let name = head.status.canonical_reason().unwrap_or_default();
    let status_line = format!("HTTP {} {name}", head.status.as_u16());
    let detail = match head.headers.get(LOCATION) {
        Some(location) if head.status.is_redirection() => {
            let target = without_secrets(&String::from_utf8_lossy(location.as_bytes()));
            format!("the redirect to {} is not followed", redactor.redact(&target))
        }
        _ => redactor.redact(&String::from_utf8_lossy(&body)),
    };
    let separator = if detail.is_empty() { "" } else { ": " };
    let says_so = head.status == StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
    let size = head.extensions.get::<HeadSize>().filter(|size| says_so || size.is_large());
    let note = size.copied().map(HeadSize::note).unwrap_or_default();
    [status_line.trim_end(), separator, &detail, &note].concat()
}

/// Adds the request's token, which an unsuccessful reply has among its extensions.
pub(super) fn with_token(redactor: Redactor, extensions: &Extensions) -> Redactor {
    let Some(header) = extensions.get::<Token>().map(Token::header) else { return redactor };
    // Redact each part of the token as well, since a receiver may quote them separately.
    let parts = header.to_str().unwrap_or_default().split([' ', '.']).skip(1);
    redactor.values([header]).words(parts)
}

pub(super) fn judge_no_reply(no_reply: NoReply) -> Outcome {
    let reason = describe(&no_reply);
    match no_reply {
        NoReply::Sent(error, _) if !was_refused(&error) => Outcome::Unknown(reason),
        NoReply::Unsent(error) if causes(&*error).any(is_out_of_files) => {
            Outcome::Postponed(reason, OUT_OF_FILES_WAIT)
        }
        _ => Outcome::Failed(reason),
    }
}

/// This process or this machine has too many files open, which says nothing of the receiver.
fn is_out_of_files(error: &(dyn Error + 'static)) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    matches!(error.downcast_ref().and_then(std::io::Error::raw_os_error), Some(ENFILE | EMFILE))
}

pub(super) fn describe(no_reply: &NoReply) -> String {
    let (what, detail) = match no_reply {
        NoReply::NoToken(cause) => ("cannot get a token", cause.clone()),
        NoReply::Unsent(error) => ("cannot connect", with_causes(&**error)),
        NoReply::Sent(error, size) if !was_refused(error) => {
            let note = if size.is_large() { size.note() } else { String::new() };
            ("no reply after sending", with_causes(&**error) + &note)
        }
        NoReply::Sent(error, _) | NoReply::Refused(error) => {
            ("the receiver did not take the request", with_causes(&**error))
        }
    };
    format!("{what}: {detail}")
}

/// An error and its causes, as one short line.
pub(crate) fn with_causes(error: &(dyn Error + 'static)) -> String {
    clean(&with_advice(causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")))
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&cause| cause.source())
}

fn was_refused(error: &BoxError) -> bool {
    causes(&**error).any(refuses_certificate)
}

/// In TLS 1.3 a client starts to send before the server has checked its certificate. These alerts
/// end the handshake, so they prove that the server never read the request.
fn refuses_certificate(error: &(dyn Error + 'static)) -> bool {
    use AlertDescription::*;
    let alerts = [
        AccessDenied,
        BadCertificate,
        CertificateExpired,
        CertificateRequired,
        CertificateRevoked,
        CertificateUnknown,
        DecryptError,
        UnknownCA,
        UnsupportedCertificate,
    ];
    // An I/O error passes on the text of the TLS error in it, but not the error itself.
    let text = error.to_string();
    alerts.into_iter().any(|alert| text == rustls::Error::AlertReceived(alert).to_string())
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let wait = if text.bytes().all(|byte| byte.is_ascii_digit()) {
        Duration::from_secs(text.parse::<u32>().ok()?.into())
    } else {
        httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()?
    };
    (!wait.is_zero()).then_some(wait)
}

/// A URL with no credentials, query or fragment.
fn without_secrets(url: &str) -> String {
    let url = url.split(['?', '#']).next().unwrap_or_default();
    let Some((scheme, rest)) = url.split_once("//") else { return url.into() };
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}//{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}

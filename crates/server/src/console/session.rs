//! Signing in and out, and identifying the caller of each page.

use std::time::{Duration, SystemTime};

use askama::Template;
use axum::{
    Extension,
    extract::{FromRequest, Request, State},
    http::{StatusCode, header, request::Parts},
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
use sendoff::{
    Database,
    access::{Caller, Denied, Role},
    operate::Actor,
};

use super::{
    format::Sentence,
    guard::{header, host},
    page::{Answer, Failure, Page},
    params::Params,
};
use crate::{Problem, Service, problem::throttled};

const LIFETIME: Duration = Duration::from_hours(12);

/// A request that [`authorize`] has let in.
pub(super) struct PageRequest {
    pub(super) service: Service,
    pub(super) caller: Caller,
    pub(super) params: Params,
}

impl PageRequest {
    pub(super) fn database(&self) -> &Database {
        self.service.database_for(&self.caller)
    }

    /// The caller, with the form's reason for the audit log.
    pub(super) fn actor(&self) -> Actor {
        self.caller.actor(self.params.get("reason").map(String::from))
    }

    /// Whether the caller is an operator, and so is shown the buttons that change things.
    pub(super) fn is_operator(&self) -> bool {
        self.caller.may(Role::Operator)
    }
}

impl FromRequest<Service> for PageRequest {
    type Rejection = Failure;

    async fn from_request(mut request: Request, service: &Service) -> Result<Self, Failure> {
        let caller = request.extensions_mut().remove::<Caller>();
        let caller = caller.ok_or(Problem::new(StatusCode::UNAUTHORIZED, "sign in first"))?;
        let params = Params::from_request(request, service).await?;
        Ok(Self { service: service.clone(), caller, params })
    }
}

/// Why a request has no caller.
pub(super) enum Refusal {
    Denied(Denied),
    /// The database could not say whether this caller's session has been ended.
    Unchecked(Caller, Problem),
}

/// Redirects to the sign-in form unless the caller may read.
pub(super) async fn authorize(
    State(service): State<Service>,
    request: Request,
    next: Next,
) -> Response {
    let (mut head, body) = request.into_parts();
    match identify(&service, &head).await {
        Ok(caller) => {
            head.extensions.insert(caller.clone());
            (Extension(caller), next.run(Request::from_parts(head, body)).await).into_response()
        }
        Err(Refusal::Unchecked(caller, problem)) => {
            (Extension(caller), Failure::from(problem)).into_response()
        }
        Err(Refusal::Denied(denied @ Denied::Throttled(wait))) => {
            throttled(wait, Failure::from(denied))
        }
        Err(Refusal::Denied(Denied::Unknown)) => {
            let wanted = if head.method.is_safe() { head.uri.path_and_query() } else { None };
            let back = Params::default().with("next", wanted.map_or("/", |it| it.as_str()));
            Redirect::to(&format!("/login?{back}")).into_response()
        }
    }
}

/// Who may read, by the request's session or else by its bearer token.
pub(super) async fn identify(service: &Service, head: &Parts) -> Result<Caller, Refusal> {
    let caller = match session(service, head) {
        Ok((caller, session)) => {
            match service.database_for(&caller).session_has_ended(session).await {
                Ok(false) => Ok(caller),
                Ok(true) => Err(Denied::Unknown),
                Err(error) => return Err(Refusal::Unchecked(caller, error.into())),
            }
        }
        Err(Denied::Unknown) => {
            service.tokens().bearer(head.headers.get(header::AUTHORIZATION).map(|it| it.as_bytes()))
        }
        Err(throttled) => Err(throttled),
    };
    let reader = |caller: Caller| caller.may(Role::Read).then_some(caller).ok_or(Denied::Unknown);
    caller.and_then(reader).map_err(Refusal::Denied)
}

/// The first of the request's cookies that is a session of one of our tokens, and whose it is.
fn session<'a>(service: &Service, head: &'a Parts) -> Result<(Caller, &'a str), Denied> {
    let name = cookie_name(head);
    let lines = head.headers.get_all(header::COOKIE).iter().map(|line| line.as_bytes());
    let cookies = lines.flat_map(|line| line.split(|&byte| byte == b';'));
    cookies
        .filter_map(|cookie| str::from_utf8(cookie).ok()?.trim().split_once('='))
        .filter(|cookie| cookie.0 == name)
        .map(|(_, session)| Ok((service.tokens().resume(session, SystemTime::now())?, session)))
        .find(|resumed| *resumed != Err(Denied::Unknown))
        .unwrap_or(Err(Denied::Unknown))
}

/// The name includes the port: browsers share cookies between ports, and a host can run several
/// consoles.
fn cookie_name(head: &Parts) -> String {
    let host = host(&head.headers, &head.uri);
    let port = host.and_then(|host| host.rsplit_once(':')?.1.parse::<u16>().ok());
    port.map_or("sendoff".into(), |port| format!("sendoff-{port}"))
}

/// The session cookie's name and attributes, which depend on the request.
struct Cookie {
    name: String,
    secure: bool,
}

impl Cookie {
    fn of(head: &Parts) -> Self {
        let secure = header(&head.headers, "origin").is_some_and(|it| it.starts_with("https:"));
        Self { name: cookie_name(head), secure }
    }

    /// Sets the cookie on a reply. `SameSite=Lax` lets a link in an alert open signed in, and is
    /// safe because no `GET` changes anything.
    fn set(self, value: &str, lifetime: Duration, reply: impl IntoResponse) -> Response {
        let (name, seconds) = (self.name, lifetime.as_secs());
        let secure = if self.secure { "; Secure" } else { "" };
        let cookie =
            format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}");
        ([(header::SET_COOKIE, cookie)], reply).into_response()
    }
}

#[derive(Template)]
#[template(path = "login.html")]
struct Login<'a> {
    next: &'a str,
    refusal: Option<&'a str>,
}

pub(super) async fn form(params: Params) -> Answer {
    Page::new("Sign in", &Login { next: next_page(&params), refusal: None })
}

pub(super) async fn sign_in(
    State(service): State<Service>,
    request: Request,
) -> Result<Response, Failure> {
    let (head, body) = request.into_parts();
    let cookie = Cookie::of(&head);
    let params = Params::from_request(Request::from_parts(head, body), &service).await?;
    let next = next_page(&params);
    let refuse = |why: &str| {
        let page = Page::new("Sign in", &Login { next, refusal: Some(why) });
        page.map(|page| (StatusCode::FORBIDDEN, page).into_response())
    };
    match service.tokens().session(params.text("token").trim(), SystemTime::now() + LIFETIME) {
        Ok((caller, session)) if caller.may(Role::Read) => {
            Ok(cookie.set(&session, LIFETIME, Redirect::to(next)))
        }
        Ok(_) => refuse("That token can only enqueue. Use an operator's or a read-only one."),
        Err(Denied::Unknown) => refuse("This relay does not know that token."),
        Err(denied @ Denied::Throttled(wait)) => {
            Ok(throttled(wait, refuse(&denied.to_string().capitalised())?))
        }
    }
}

/// Ends the session on every relay. If that fails, the browser keeps it, so that it can try again.
pub(super) async fn sign_out(State(service): State<Service>, head: Parts) -> Response {
    let ended = match session(&service, &head) {
        Ok((_, it)) => service.database().end_session(it, LIFETIME).await.map_err(Problem::from),
        Err(Denied::Unknown) => Ok(()),
        Err(throttled) => Err(throttled.into()),
    };
    match ended {
        Ok(()) => Cookie::of(&head).set("", Duration::ZERO, Redirect::to("/login")),
        Err(Problem { status, error, .. }) => {
            (status, Page::new("Sign out", &StillSignedIn { error })).into_response()
        }
    }
}

#[derive(Template)]
#[template(path = "still_signed_in.html")]
struct StillSignedIn {
    error: String,
}

/// The page to open after signing in. Only a local path is accepted.
fn next_page(params: &Params) -> &str {
    let plain = |next: &&str| next.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    let local = |next: &&str| next.starts_with('/') && !next.starts_with("//");
    params.get("next").filter(plain).filter(local).unwrap_or("/")
}

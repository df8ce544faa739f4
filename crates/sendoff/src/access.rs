//! Bearer tokens, and what each allows. The API, the console and Cloud Tasks share them.

mod guesses;
mod session;

use std::{
    env, fmt,
    str::FromStr,
    sync::Arc,
    time::{Duration, Instant},
};

use sendoff_core::topic_matches;
use serde::Serialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use self::guesses::Guesses;
use crate::operate::Actor;

/// A token of this many characters is taken to be too long to guess.
const LONG: usize = 32;

/// What a token allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Everything.
    Operator,
    /// Reading everything except payloads, metadata and the text of replies.
    Read,
    /// Enqueueing.
    Enqueue,
    /// Claiming messages, and extending and settling the claims.
    Worker,
}

impl Role {
    /// Every role.
    pub const ALL: [Self; 4] = [Self::Operator, Self::Read, Self::Enqueue, Self::Worker];

    /// As the configuration file spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Operator => "operator",
            Self::Read => "read",
            Self::Enqueue => "enqueue",
            Self::Worker => "worker",
        }
    }

    /// The environment variable that can hold a token for it.
    pub fn variable(self) -> &'static str {
        match self {
            Self::Operator => "SENDOFF_TOKEN",
            Self::Read => "SENDOFF_READ_TOKEN",
            Self::Enqueue => "SENDOFF_ENQUEUE_TOKEN",
            Self::Worker => "SENDOFF_WORKER_TOKEN",
        }
    }

    /// The key by which a token with this role can be confined, if it can: `queues` or `topics`.
    pub fn confined_by(self) -> Option<&'static str> {
        match self {
            Self::Operator | Self::Read => None,
            Self::Enqueue => Some("topics"),
            Self::Worker => Some("queues"),
        }
    }
}

/// Whoever has presented a token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Caller {
    /// The token's name.
    pub name: String,
    /// What it allows.
    pub role: Role,
    /// If set, the only queues that it may use or, for the role `enqueue`, the patterns of the only topics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confined_to: Option<Vec<String>>,
}

/// A caller's token does not allow what it asked for.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Forbidden {
    /// It has the first role, and needs the second.
    #[error("this needs a token with the role {}, and this one has {}", .1.name(), .0.name())]
    Role(Role, Role),
    /// It is confined to these queues or topics.
    #[error("this token is confined to {}", .0.join(", "))]
    Confined(Vec<String>),
}

impl Caller {
    /// Whether it may do what `needed` allows.
    pub fn may(&self, needed: Role) -> bool {
        self.role == needed || self.role == Role::Operator
    }

    /// As [`may`](Self::may), as an error.
    pub fn require(&self, needed: Role) -> Result<(), Forbidden> {
        self.may(needed).then_some(()).ok_or(Forbidden::Role(self.role, needed))
    }

    /// The only queues that it may use, if it is confined to some.
    pub fn queues(&self) -> Option<&[String]> {
        self.confined_to.as_deref()
    }

    /// Refuses a queue that it is confined away from.
    pub fn require_queue(&self, queue: &str) -> Result<(), Forbidden> {
        self.require_within(|name| name == queue)
    }

    /// Refuses a topic that it is confined away from.
    pub fn require_topic(&self, topic: &str) -> Result<(), Forbidden> {
        self.require_within(|pattern| topic_matches(pattern, topic))
    }

    /// Refuses any caller that is confined.
    pub fn require_unconfined(&self) -> Result<(), Forbidden> {
        self.require_within(|_| false)
    }

    fn require_within(&self, allows: impl Fn(&str) -> bool) -> Result<(), Forbidden> {
        let refusing = self.confined_to.as_ref().filter(|all| !all.iter().any(|it| allows(it)));
        refusing.map_or(Ok(()), |all| Err(Forbidden::Confined(all.clone())))
    }

    /// The caller, for the audit log.
    pub fn actor(&self, reason: Option<String>) -> Actor {
        Actor { name: self.name.clone(), reason }
    }
}

/// Why a caller was not admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denied {
    /// The token is missing, or is not one of the server's.
    #[error("the token is missing or unknown")]
    Unknown,
    /// Too many wrong tokens have been tried. Another may be tried after this long.
    #[error("too many wrong tokens have been tried; try again in {} s", .0.as_secs())]
    Throttled(Duration),
}

/// A bearer token. Only its digest is kept, so a comparison does not show its length.
#[derive(Clone)]
pub struct Token {
    digest: [u8; 32],
    is_long: bool,
}

/// Why a token cannot be used. It never quotes one.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TokenError {
    /// The token has characters that a header cannot carry.
    #[error("a token is one word of printable ASCII; `openssl rand -hex 32` makes one")]
    Malformed,
    /// The token in this environment variable is malformed.
    #[error("{0} cannot be used: {cause}", cause = Self::Malformed)]
    Variable(&'static str),
    /// Two names have the same token, so the caller and the role would be ambiguous.
    #[error("the tokens named {0:?} and {1:?} are the same; give each its own")]
    Shared(String, String),
    /// A token with this role sees the whole installation.
    #[error("a token with the role {} cannot be confined", .0.name())]
    Unconfinable(Role),
}

impl FromStr for Token {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let valid = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
        let token = Self { digest: Sha256::digest(text).into(), is_long: text.len() >= LONG };
        valid.then_some(token).ok_or(TokenError::Malformed)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token")
    }
}

/// The tokens that a server admits. It throttles guessing, and its clones share that limit.
#[derive(Clone, Debug, Default)]
pub struct Tokens {
    known: Vec<(Token, Caller)>,
    guesses: Arc<Guesses>,
}

impl Tokens {
    /// The token in each role's [variable](Role::variable), named for its role. An empty one is unset.
    pub fn from_env() -> Result<Self, TokenError> {
        Role::ALL.into_iter().try_fold(Self::default(), |tokens, role| {
            let Some(text) = env::var_os(role.variable()).filter(|text| !text.is_empty()) else {
                return Ok(tokens);
            };
            let token = text.to_string_lossy().parse();
            let token = token.map_err(|_| TokenError::Variable(role.variable()))?;
            tokens.with(role.name(), role, token)
        })
    }

    /// Adds a token. The audit log has its `name`.
    pub fn with(self, name: &str, role: Role, token: Token) -> Result<Self, TokenError> {
        self.with_confined(name, role, token, None)
    }

    /// As [`with`](Self::with), for a token that may be [confined](Caller::confined_to).
    pub fn with_confined(
        mut self,
        name: &str,
        role: Role,
        token: Token,
        confined_to: Option<Vec<String>>,
    ) -> Result<Self, TokenError> {
        if confined_to.is_some() && role.confined_by().is_none() {
            return Err(TokenError::Unconfinable(role));
        }
        if let Some((_, other)) = self.holder(&token) {
            return Err(TokenError::Shared(other.name.clone(), name.into()));
        }
        self.known.push((token, Caller { name: name.into(), role, confined_to }));
        Ok(self)
    }

    /// Whether it admits nobody.
    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    /// Who has this token.
    pub fn find(&self, token: &str) -> Result<Caller, Denied> {
        let token: Token = token.parse().map_err(|_| Denied::Unknown)?;
        self.admit(token.digest, self.holder(&token))
    }

    /// Who has the token in the value of an `Authorization` header, if there is one.
    pub fn bearer(&self, authorization: Option<&[u8]>) -> Result<Caller, Denied> {
        let parts = authorization.and_then(|value| str::from_utf8(value).ok()?.split_once(' '));
        match parts {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => self.find(token),
            _ => Err(Denied::Unknown),
        }
    }

    fn holder(&self, token: &Token) -> Option<&(Token, Caller)> {
        self.known.iter().find(|(known, _)| known.digest.ct_eq(&token.digest).into())
    }

    /// While guessing is throttled, a short token is refused even if it is right, or guessing would
    /// go on as fast as before. A long one is let in, so that a stranger cannot lock its holder out.
    fn admit(&self, tried: [u8; 32], found: Option<&(Token, Caller)>) -> Result<Caller, Denied> {
        if !found.is_some_and(|(token, _)| token.is_long) {
            let wrong = found.is_none().then_some(tried);
            self.guesses.check(wrong, Instant::now()).map_err(Denied::Throttled)?;
        }
        found.map(|(_, caller)| caller.clone()).ok_or(Denied::Unknown)
    }
}

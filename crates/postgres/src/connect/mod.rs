//! Connects to PostgreSQL with the strings, variables and TLS modes that psql takes.

mod connections;
mod dialects;
mod endpoint;
mod error;
mod generation;
mod parameters;
mod password;
mod revocation;
mod session;
mod tls;
mod verifier;

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::watch;
use tokio_postgres::config::{LoadBalanceHosts, SslMode};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use connections::Connections;
pub(crate) use connections::Purpose;
use endpoint::Endpoint;
pub use error::ConnectError;
pub(crate) use generation::Generation;
use parameters::Parameters;
use password::Password;
pub use password::find_password;
pub(crate) use session::{CONNECTING, Planning, Session, Setup};
use tls::{Mode, Tls};

/// The half of a connection that does the I/O. Await or poll it, or its [`Client`] makes no progress.
pub type Connection =
    tokio_postgres::Connection<Socket, <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream>;

/// A database and how to reach it. It prints as `host:port/dbname`, never with the password.
///
/// ```
/// let target = sendoff_postgres::Target::parse("postgres://app:secret@db.internal:6432/shop?sslmode=require")?;
/// assert_eq!(target.to_string(), "db.internal:6432/shop");
/// # Ok::<(), sendoff_postgres::ConnectError>(())
/// ```
#[derive(Clone)]
pub struct Target {
    endpoints: Vec<Endpoint>,
    /// What the endpoints share.
    config: Arc<Config>,
    tls: Tls,
    password: Password,
    /// What the pools of every clone have open.
    pub(crate) connections: Arc<Connections>,
    /// Tells every clone's connections that they are retired.
    retirements: watch::Sender<()>,
    /// Its connections are retired with its clones', and it retires none itself.
    follows: bool,
}

impl Target {
    /// Reads a URL or a `key=value` string. The `PG*` environment variables give what it leaves out.
    pub fn parse(text: &str) -> Result<Self, ConnectError> {
        Self::parse_with_env(text, |name| env::var(name).ok())
    }

    /// Like [`parse`](Self::parse), with `env` in place of this process's environment.
    pub fn parse_with_env(
        text: &str,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConnectError> {
        let parameters = Parameters::read(text, &env)?;
        Ok(Self {
            endpoints: Endpoint::list(&parameters)?,
            config: Arc::new(parameters.driver_config()?),
            tls: Tls::new(&parameters, env("HOME"))?,
            password: Password::new(&parameters, env("HOME")),
            connections: Arc::default(),
            retirements: watch::Sender::default(),
            follows: false,
        })
    }

    /// Calls `get` for the password of each new connection, as a short-lived token needs. The call
    /// counts towards `connect_timeout`, and its error is logged.
    ///
    /// ```
    /// # async fn new_token() -> std::io::Result<String> { Ok(String::new()) }
    /// let target = sendoff_postgres::Target::parse("postgres://app@db.internal/shop")?.with_password(new_token);
    /// # Ok::<(), sendoff_postgres::ConnectError>(())
    /// ```
    pub fn with_password<F, E>(self, get: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>> + 'static,
    {
        let get = move || get().map_err(Into::into).boxed();
        Self { password: Password::Function(Arc::new(get)), ..self }
    }

    /// How long one host may take to connect.
    pub(crate) fn connect_timeout(&self) -> Duration {
        self.config.get_connect_timeout().copied().unwrap_or(Duration::MAX)
    }

    /// Opens a connection to the first host that is up, and shows it as `application_name` in
    /// `pg_stat_activity`. Each host has `connect_timeout`, 5 s by default, to get through TLS and login.
    #[doc(hidden)]
    pub async fn connect(
        &self,
        application_name: &str,
    ) -> Result<(Client, Connection), ConnectError> {
        let mut endpoints: Vec<_> = self.endpoints.iter().collect();
        if self.config.get_load_balance_hosts() == LoadBalanceHosts::Random {
            fastrand::shuffle(&mut endpoints);
        }
        let mut causes = Vec::new();
        for endpoint in endpoints {
            let limit = self.connect_timeout();
            let connecting = self.connect_to(endpoint, application_name);
            let cause = match tokio::time::timeout(limit, connecting).await {
                Ok(Err(ConnectError::Unreachable { cause, .. })) => cause,
                Ok(answer) => return answer,
                Err(_) => format!("no answer within {} s (connect_timeout)", limit.as_secs()),
            };
            let several = self.endpoints.len() > 1;
            causes.push(if several { format!("{endpoint}: {cause}") } else { cause });
        }
        Err(ConnectError::Unreachable { target: self.to_string(), cause: causes.join("; ") })
    }

    async fn connect_to(
        &self,
        endpoint: &Endpoint,
        name: &str,
    ) -> Result<(Client, Connection), ConnectError> {
        let mut config = endpoint.apply_to(&self.config);
        config.application_name(name);
        // A failure matters only if the server then asks for a password.
        let password = self.password.look_up(endpoint, &config).await;
        if let Ok(Some(password)) = &password {
            config.password(password);
        }
        let tls = if endpoint.is_unix_socket() { Tls::disabled() } else { self.tls.clone() };
        let (first, second) = match tls.mode {
            Mode::Disable => (SslMode::Disable, None),
            Mode::Allow => (SslMode::Disable, Some(SslMode::Require)),
            Mode::Prefer => (SslMode::Prefer, Some(SslMode::Disable)),
            Mode::Require | Mode::VerifyCa | Mode::VerifyFull => (SslMode::Require, None),
        };
        let connector = tls.connector().await?;
        let mut attempt = async |mode| {
            let result = config.ssl_mode(mode).connect(connector.clone()).await;
            result.map_err(|error| {
                match (ConnectError::explain(self.to_string(), &error), &password) {
                    (ConnectError::Password { target, .. }, Err(cause)) => {
                        ConnectError::Password { target, cause: printable(cause) }
                    }
                    (error, _) => error,
                }
            })
        };
        match (attempt(first).await, second) {
            (Err(error), Some(second)) if error.may_depend_on_tls() => attempt(second)
                .await
                .map_err(|later| if later.may_depend_on_tls() { error } else { later }),
            (result, _) => result,
        }
    }
}

impl FromStr for Target {
    type Err = ConnectError;

    fn from_str(text: &str) -> Result<Self, ConnectError> {
        Self::parse(text)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoints: Vec<_> = self.endpoints.iter().map(Endpoint::to_string).collect();
        f.write_str(&endpoints.join(","))?;
        match self.config.get_dbname().or(self.config.get_user()) {
            Some(database) => write!(f, "/{}", printable(database)),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Target({self})")
    }
}

/// Removes control characters, so that a name or a server's words are safe to print.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

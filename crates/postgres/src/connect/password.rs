//! Passwords that are looked up for each new connection, so that a short-lived token can be one.

use std::{error::Error, io::ErrorKind, path::PathBuf, sync::Arc};

use futures_util::future::BoxFuture;
use tokio_postgres::Config;

use super::{endpoint::Endpoint, parameters::Parameters};

pub(super) type Cause = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub(super) enum Password {
    /// The one in the connection string or the environment, if any.
    Fixed,
    /// A file in the format of `~/.pgpass`.
    File(PathBuf),
    Function(Arc<dyn Fn() -> BoxFuture<'static, Result<String, Cause>> + Send + Sync>),
}

impl Password {
    pub(super) fn new(parameters: &Parameters, home: Option<String>) -> Self {
        let usual = home.map(|home| PathBuf::from(home).join(".pgpass"));
        let file = parameters.get("passfile").map(PathBuf::from).or(usual);
        file.filter(|_| parameters.get("password").is_none()).map_or(Self::Fixed, Self::File)
    }

    /// The password for a host, or why it cannot be had.
    pub(super) async fn look_up(
        &self,
        endpoint: &Endpoint,
        config: &Config,
    ) -> Result<Option<String>, String> {
        match self {
            Self::Fixed => Ok(None),
            Self::Function(get) => get()
                .await
                .map(Some)
                .map_err(|error| format!("the password function failed: {error}")),
            Self::File(path) => {
                let text = match tokio::fs::read_to_string(path).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                    read => read.map_err(|error| format!("{path:?} cannot be read: {error}"))?,
                };
                let own_name = || whoami::username().unwrap_or_default();
                let user = config.get_user().map_or_else(own_name, String::from);
                let (database, port) =
                    (config.get_dbname().unwrap_or(&user), endpoint.port.to_string());
                Ok(find_password(&text, [endpoint.name_in_password_file(), &port, database, &user]))
            }
        }
    }
}

/// The password of the first line like `host:port:database:user:password` that matches.
pub fn find_password(file: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = file.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
    lines.map(fields).find_map(|fields| {
        let matches =
            fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(4).filter(|_| matches)
    })
}

/// Splits a line at each colon that no backslash escapes.
fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut chars) = (Vec::new(), String::new(), line.chars());
    while let Some(c) = chars.next() {
        match c {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(chars.next().unwrap_or(c)),
            _ => field.push(c),
        }
    }
    fields.push(field);
    fields
}

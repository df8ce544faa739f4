//! Options that several commands take.

use nix::unistd::{User, getuid};
use sendoff_postgres::operations::{Actor, Cursor, Filter, Moment, parse_time_or_age};

/// Who is asking, for the audit log.
#[derive(clap::Args)]
pub(crate) struct ActorArgs {
    /// Why, for the audit log.
    #[arg(long)]
    reason: Option<String>,
    /// Who is asking, for the audit log [default: the system's user]
    #[arg(long, env = "SENDOFF_ACTOR", value_name = "NAME")]
    actor: Option<String>,
}

impl ActorArgs {
    pub(crate) fn actor(self) -> Actor {
        let user = || {
            let user = User::from_uid(getuid()).ok().flatten();
            user.map_or_else(|| format!("uid {}", getuid()), |user| user.name)
        };
        Actor { name: self.actor.unwrap_or_else(user), reason: self.reason }
    }
}

/// Which page of a listing to print.
#[derive(clap::Args)]
pub(crate) struct Paging {
    /// The most rows to print, up to 10000.
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub(crate) limit: u16,
    /// Go on from where an earlier listing stopped.
    #[arg(long, value_name = "CURSOR")]
    pub(crate) after: Option<Cursor>,
}

/// The selectors. A message must pass all that are given.
#[derive(clap::Args)]
#[group(id = "selectors", multiple = true)]
pub(crate) struct Selectors {
    /// Only messages in these states. A listing also takes unsorted and unrouted.
    #[arg(long, value_delimiter = ',', value_parser = state)]
    state: Vec<String>,
    /// Only messages with this ordering key.
    #[arg(long)]
    key: Option<String>,
    /// Only this tenant's messages. An empty name takes those with no tenant.
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Only this topic, in which * matches any run of characters.
    #[arg(long)]
    topic: Option<String>,
    /// Only messages whose last error has this text, in any case.
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    error: Option<String>,
    /// Only messages that are dead of exactly this cause, as the console groups them.
    #[arg(long, value_name = "TEXT")]
    cause: Option<String>,
    /// Only messages enqueued at or after this time, or within this long: 2h.
    #[arg(long, value_name = "TIME", value_parser = parse_time_or_age)]
    since: Option<Moment>,
    /// Only messages enqueued before this time, or longer ago than this.
    #[arg(long, value_name = "TIME", value_parser = parse_time_or_age)]
    until: Option<Moment>,
}

impl From<Selectors> for Filter {
    fn from(
        Selectors { state, key, tenant, topic, error, cause, since, until }: Selectors,
    ) -> Self {
        let mut filter = Self::default();
        (filter.key, filter.tenant, filter.topic, filter.error) = (key, tenant, topic, error);
        (filter.cause, filter.since, filter.until) = (cause, since, until);
        state.iter().for_each(|name| filter.add_state(name).expect("clap checked it"));
        filter
    }
}

fn state(name: &str) -> Result<String, String> {
    Filter::default().add_state(name).map(|()| name.into())
}

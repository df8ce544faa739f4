//! `sendoff enqueue`

mod archive;
pub(super) mod content;
mod file;
mod line;

use std::{
    io,
    path::{Path, PathBuf},
};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use miette::{IntoDiagnostic, Report, Result, ensure, miette};
use sendoff::{Due, IfDuplicate, NewMessage, archive::Source, client::Time};
use sendoff_archive::Lines;
use sendoff_core::text::{InvalidValue, parse_duration};
use sendoff_postgres::operations::{Enqueuer, Moment, parse_moment};

use self::{
    archive::{Filters, Restore},
    content::{Content, refused},
};
use crate::{
    globals::Globals,
    output::{Format, escaped, note},
};

#[derive(clap::Args)]
pub(crate) struct Enqueue {
    /// A JSON Lines file, an archive's file, folder or URL, or - for standard input. It is enqueued
    /// whole or not at all.
    #[arg(required_unless_present = "topic", conflicts_with_all = ["OneMessage", "Content"])]
    file: Option<PathBuf>,
    /// The one message's topic. For an archive, only this topic, in which * matches any run of characters.
    #[arg(long)]
    topic: Option<String>,
    /// The one message's id [default: a new UUID]. For an archive, only this message.
    #[arg(long)]
    id: Option<String>,
    /// The one message's tenant. For an archive, only this tenant's messages.
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// What a known idempotency key does [default: ignore the same payload, refuse another]
    #[arg(long, value_name = "CHOICE", value_parser = if_duplicate())]
    if_duplicate: Option<IfDuplicate>,
    #[command(flatten)]
    one: OneMessage,
    #[command(flatten)]
    restore: Restore,
}

fn if_duplicate() -> impl TypedValueParser<Value = IfDuplicate> {
    let choose = |name| if name == "ignore" { IfDuplicate::Ignore } else { IfDuplicate::Error };
    PossibleValuesParser::new(["ignore", "error"]).map(choose)
}

#[derive(clap::Args)]
#[command(next_help_heading = "One message")]
#[group(args = ["idempotency_key", "idempotency_scope", "available_at", "expires_at"])]
struct OneMessage {
    #[command(flatten)]
    content: Content,
    /// Enqueueing it again adds nothing.
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Where the idempotency key is unique [default: the topic]
    #[arg(long, value_name = "SCOPE")]
    idempotency_scope: Option<String>,
    /// It is not delivered before this time.
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    available_at: Option<Moment>,
    /// No attempt starts after this time, or after this long: 5m.
    #[arg(long, value_name = "TIME", value_parser = time_or_wait)]
    expires_at: Option<Due>,
}

/// Parses a time or, as that long from now, a duration.
fn time_or_wait(text: &str) -> Result<Due, InvalidValue> {
    parse_duration(text).map(Due::In).or_else(|_| parse_moment(text).map(|at| Due::At(Time(at.0))))
}

impl Enqueue {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (database, format) = (globals.database().await?, globals.format);
        let Self { file, topic, id, tenant, if_duplicate, one, restore } = self;
        let is_plain = restore == Restore::default();
        let Some(path) = file else {
            ensure!(
                is_plain,
                "one message is not an archive, so it takes none of an archive's options"
            );
            let mut given = NewMessage::default();
            given.topic = topic.unwrap_or_default();
            given.id = id;
            given.tenant = tenant;
            given.if_duplicate = if_duplicate;
            return one.enqueue(database.enqueuer().await.into_diagnostic()?, given, format).await;
        };
        let source = match path.to_str().filter(|path| path.contains("://")) {
            Some(url) => archive::bucket(url, globals)?,
            None if path.is_dir() => Source::Path(path),
            None => {
                let mut lines = open(&path)?;
                if !lines.is_archive().map_err(not_enqueued)? {
                    ensure!(
                        is_plain && topic.is_none() && id.is_none() && tenant.is_none(),
                        "{} is empty, or is not an archive, whose first line is a whole JSON object with a history; \
                         only an archive takes selectors, --as-new and --dry-run",
                        path.display()
                    );
                    let enqueuer = database.enqueuer().await.into_diagnostic()?;
                    return file::enqueue(enqueuer, lines, if_duplicate, format).await;
                }
                Source::Lines(lines)
            }
        };
        ensure!(
            if_duplicate.is_none(),
            "an archive's idempotency keys are not checked, so leave out --if-duplicate"
        );
        restore.run(&database, source, Filters { topic, id, tenant }, format).await
    }
}

/// Opens a file or standard input. Reading blocks, which is fine as this command has no other work.
fn open(path: &Path) -> Result<Lines> {
    let stdin = || Lines::new("standard input".into(), io::stdin());
    if path == "-" { stdin() } else { Lines::open(path) }.map_err(not_enqueued)
}

fn not_enqueued(error: impl std::error::Error) -> Report {
    miette!(help = "nothing was enqueued", "{}", escaped(error))
}

impl OneMessage {
    async fn enqueue(
        self,
        enqueuer: Enqueuer,
        mut message: NewMessage,
        format: Format,
    ) -> Result<()> {
        self.content.fill(&mut message, "--topic needs --payload, or an archive to select from")?;
        message.expires_at = self.expires_at;
        message.idempotency_key = self.idempotency_key;
        message.idempotency_scope = self.idempotency_scope;
        message.available_at = self.available_at.map(|at| Due::At(Time(at.0)));
        let (enqueuer, enqueued) = enqueuer.add(vec![message]).await.map_err(refused)?;
        enqueuer.commit().await.into_diagnostic()?;
        if enqueued[0].duplicate && !format.json {
            note("Nothing was added: this message already has the idempotency key.");
        }
        format.print(&enqueued[0], |enqueued| escaped(&enqueued.id))
    }
}

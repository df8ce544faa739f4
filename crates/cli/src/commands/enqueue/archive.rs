//! Enqueueing an archive again.

use std::sync::{Arc, Mutex};

use miette::{IntoDiagnostic, Result, ensure};
use sendoff::{
    Archived, Database,
    archive::{Bucket, BucketUrl, Reader, Source},
};
use sendoff_archive::DEFAULT_TIMEOUT;
use sendoff_core::topic_matches;
use sendoff_postgres::operations::{Moment, Restored, parse_time_or_age};
use serde::Serialize;

use super::not_enqueued;
use crate::{
    globals::Globals,
    output::{Format, messages, progress_bar},
};

/// Which of an archive's messages to enqueue, and how.
#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "An archive")]
pub(super) struct Restore {
    /// Give fresh ids, so that an inbox applies them again.
    #[arg(long)]
    as_new: bool,
    /// Only messages that every queue left in one of these states [default: delivered]
    #[arg(long, value_delimiter = ',', value_parser = ["delivered", "discarded", "cancelled", "expired"])]
    state: Vec<String>,
    /// Only messages with this ordering key.
    #[arg(long)]
    key: Option<String>,
    /// Only messages enqueued at or after this time, or within this long: 60d.
    #[arg(long, value_name = "TIME", value_parser = parse_time_or_age)]
    since: Option<Moment>,
    /// Only messages enqueued before this time, or longer ago than this.
    #[arg(long, value_name = "TIME", value_parser = parse_time_or_age)]
    until: Option<Moment>,
    /// Check the archive and count the messages, and enqueue none.
    #[arg(long)]
    dry_run: bool,
}

/// Each line of the archive is counted in one of these fields.
#[derive(Clone, Copy, Default, Serialize)]
struct LineCounts {
    #[serde(flatten)]
    restored: Restored,
    /// Lines that repeat another.
    repeated: u64,
    /// Lines that a selector left out.
    unselected: u64,
    /// Lines that only `--state` left out.
    other_state: u64,
    dry_run: bool,
}

/// The archive at a URL. It uses the configuration file's options if that names the same bucket.
pub(super) fn bucket(url: &str, globals: &Globals) -> Result<Source> {
    let url: BucketUrl = url.parse().into_diagnostic()?;
    let configured = globals.config_if_any()?.map(|config| config.bucket(&url)).transpose()?;
    let unconfigured = || Bucket::new(url, &[], DEFAULT_TIMEOUT).into_diagnostic();
    configured.flatten().map_or_else(unconfigured, Ok).map(Source::Bucket)
}

impl Restore {
    pub(super) async fn run(
        self,
        database: &Database,
        source: Source,
        filters: Filters,
        format: Format,
    ) -> Result<()> {
        let (as_new, dry_run) = (self.as_new, self.dry_run);
        let counts = Arc::new(Mutex::new(LineCounts { dry_run, ..LineCounts::default() }));
        let bar = progress_bar("{pos} {msg}");
        bar.set_message("read");
        let (counted, read) = (counts.clone(), bar.clone());
        let mut reader = Reader::ordered(source, move |message| {
            read.inc(1);
            self.admit(message, &filters, &mut counted.lock().expect("counting never panics"))
        });

        // The first batch comes only after the whole archive has been checked, so read it before
        // starting the transaction.
        let mut next = reader.next_batch().await.map_err(not_enqueued)?;
        let mut counts = *counts.lock().expect("counting never panics");
        counts.repeated = bar.position() - counts.unselected - counts.other_state;
        ensure!(next.is_some(), "no message in the archive was selected{}", left_out(&counts));
        bar.reset();
        bar.set_message("enqueued");
        let mut restorer = database.restorer(as_new).await.map_err(not_enqueued)?;
        while let Some(batch) = next {
            restorer = restorer.add(&batch).await.map_err(not_enqueued)?;
            counts.repeated -= batch.len() as u64;
            bar.inc(batch.len() as u64);
            next = reader.next_batch().await.map_err(not_enqueued)?;
        }
        counts.restored = if dry_run {
            restorer.restored()
        } else {
            restorer.commit().await.into_diagnostic()?
        };
        bar.finish_and_clear();
        format.print(&counts, |counts| {
            let verb = if dry_run { "Would enqueue" } else { "Enqueued" };
            format!("{verb} {}{}.", messages(counts.restored.enqueued), left_out(counts))
        })
    }

    fn admit(
        &self,
        Archived { envelope, history, .. }: &Archived,
        filters: &Filters,
        counts: &mut LineCounts,
    ) -> bool {
        let created = Moment::from(envelope.created_at);
        let tenant = envelope.tenant.as_deref().unwrap_or_default();
        let selected =
            filters.topic.as_ref().is_none_or(|topic| topic_matches(topic, &envelope.topic))
                && filters.id.as_ref().is_none_or(|id| *id == envelope.id)
                && filters.tenant.as_ref().is_none_or(|wanted| wanted == tenant)
                && (self.key.is_none() || self.key == envelope.ordering_key)
                && self.since.is_none_or(|since| created >= since)
                && self.until.is_none_or(|until| created < until);
        // Messages that were discarded or cancelled are restored only if `--state` asks for them.
        let is_wanted = |state: &str| match &self.state[..] {
            [] => state == "delivered",
            states => states.iter().any(|wanted| wanted == state),
        };
        let in_state = match &history[..] {
            // The message's queues were deleted, so there is no record that it was delivered.
            [] => is_wanted("discarded"),
            history => history.iter().all(|delivery| is_wanted(&delivery.state)),
        };
        counts.unselected += u64::from(!selected);
        counts.other_state += u64::from(selected && !in_state);
        selected && in_state
    }
}

/// `--topic`, `--id` and `--tenant`, which select messages when the input is an archive.
pub(super) struct Filters {
    pub(super) topic: Option<String>,
    pub(super) id: Option<String>,
    pub(super) tenant: Option<String>,
}

fn left_out(counts: &LineCounts) -> String {
    let reasons = [
        (counts.restored.present, "already in the database (see `sendoff messages replay`)"),
        (counts.restored.erased, "erased"),
        (counts.repeated, "repeated in the archive"),
        (counts.other_state, "in another state (see --state)"),
        (counts.unselected, "not selected"),
    ];
    let reasons = reasons.iter().filter(|(count, _)| *count > 0);
    match reasons.map(|(count, reason)| format!("{count} {reason}")).collect::<Vec<_>>() {
        reasons if reasons.is_empty() => String::new(),
        reasons => format!("; left out: {}", reasons.join(", ")),
    }
}

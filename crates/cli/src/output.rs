//! Prints data as tables or JSON, escaping any terminal controls in it.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
};

use comfy_table::{Table, presets::NOTHING};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use miette::{IntoDiagnostic, Result};
use sendoff::postgres::operations::{Backoff, Cursor, Moment};
use sendoff_core::text::escape;
pub(crate) use sendoff_core::text::format_rate as rate;
use serde::Serialize;

use crate::logs;

/// Writes to standard output. A closed pipe, as from `head`, is not an error.
pub(crate) fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.into_diagnostic(),
    }
}

/// Writes a note for the user to standard error.
pub(crate) fn note(text: impl Display) {
    if logs::is_json() {
        tracing::info!(target: logs::ALWAYS, "{text}");
    } else {
        _ = writeln!(io::stderr(), "{}", escaped(text));
    }
}

/// A bar of no known length, which is cleared when it is dropped.
pub(crate) fn progress_bar(template: &'static str) -> ProgressBar {
    ProgressBar::no_length().with_finish(ProgressFinish::AndClear).with_style(bar_style(template))
}

pub(crate) fn bar_style(template: &'static str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is well formed")
}

/// How data is printed.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Format {
    /// Print JSON.
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

impl Format {
    /// Renders `data` as a line of JSON under `--json`, and otherwise with `text`.
    pub(crate) fn render<T: Serialize>(self, data: &T, text: impl FnOnce(&T) -> String) -> String {
        if !self.json {
            return text(data) + "\n";
        }
        escaped_json(&serde_json::to_string(data).expect("operations' types always serialize"))
    }

    pub(crate) fn print<T: Serialize>(
        self,
        data: &T,
        text: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        print(self.render(data, text))
    }

    /// Prints a page of a listing, and says how to get the `next`. JSON has that in the page itself.
    pub(crate) fn print_page<T: Serialize>(
        self,
        page: &T,
        next: Option<Cursor>,
        text: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        self.print(page, text)?;
        if let Some(next) = next.filter(|_| !self.json) {
            note(format!("For more, add --after {next}"));
        }
        Ok(())
    }
}

/// Escapes the characters that could move the cursor, recolour a terminal or reorder a line.
pub(crate) fn escaped(text: impl Display) -> String {
    escape(&text.to_string(), |c| c.escape_default().to_string())
}

/// Escapes the same characters in compact JSON without changing its meaning, and adds a newline.
pub(crate) fn escaped_json(json: &str) -> String {
    escape(json, |c| format!("\\u{:04x}", u32::from(c))) + "\n"
}

/// Lines up rows under a header, leaving out the columns that are empty in every row.
pub(crate) fn table<Row: AsRef<[String]>>(
    header: &[&str],
    rows: impl IntoIterator<Item = Row>,
) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let used = |&at: &usize| rows.iter().any(|row| !row.as_ref()[at].is_empty());
    let used: Vec<_> = (0..header.len()).filter(used).collect();
    let head = used.iter().map(|&at| header[at].to_uppercase()).collect();
    let body = rows.iter().map(|row| used.iter().map(|&at| row.as_ref()[at].clone()).collect());
    columns([head].into_iter().chain(body))
}

/// Lines up names and values, leaving out the empty ones.
pub(crate) fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    columns(given.map(|(name, value)| vec![name.into(), value]))
}

fn columns(rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).add_rows(rows.map(|row| row.into_iter().map(escaped)));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// A cell that may be empty.
pub(crate) fn cell(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// A time, to the second.
pub(crate) fn time(moment: Moment) -> String {
    format!("{moment:.0}")
}

/// Describes why a queue is backing off from its receiver, if it is.
pub(crate) fn backoff(Backoff { outage, quiet_until }: Backoff) -> Option<String> {
    match (outage, quiet_until.map(time)) {
        (true, Some(until)) => Some(format!("in an outage, next probe at {until}")),
        (true, None) => Some("in an outage, probing".into()),
        (false, until) => Some(format!("waiting out a Retry-After until {}", until?)),
    }
}

/// Marks a value that an operator has set.
pub(crate) fn mark_set(value: String, is_set: bool) -> String {
    if is_set { value + " (set)" } else { value }
}

/// `1 message`, `2 messages`.
pub(crate) fn messages(count: impl Display) -> String {
    let count = count.to_string();
    format!("{count} message{}", if count == "1" { "" } else { "s" })
}

/// The start of a long text, for a table.
pub(crate) fn shorten(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

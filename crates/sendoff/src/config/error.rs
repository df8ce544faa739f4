//! Errors that point into the file, and show no more of it than is safe.

use std::{
    fmt::{self, Display},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use miette::{Diagnostic, MietteError, MietteSpanContents, SourceCode, SourceSpan, SpanContents};
use sendoff_core::text::{escape, lookalike_hint, nearest};

/// What is wrong with a configuration, as `FILE:LINE: cause; remedy`.
#[derive(Debug, thiserror::Error, Diagnostic)]
#[error("{message}")]
pub struct ConfigError {
    message: String,
    #[source_code]
    snippet: Option<Arc<Snippet>>,
    #[label]
    marked: Option<SourceSpan>,
}

impl ConfigError {
    pub(super) fn unreadable(path: &Path, error: &io::Error) -> Self {
        let remedy = match error.kind() {
            io::ErrorKind::InvalidData => "save it as UTF-8",
            _ => "create it, or name another file with --config",
        };
        let message = format!("{}: cannot read the file: {error}; {remedy}", path.display());
        Self { message, snippet: None, marked: None }
    }
}

/// The text of a configuration, and where it came from.
pub(super) struct File {
    pub(super) path: PathBuf,
    pub(super) text: String,
}

impl File {
    pub(super) fn new(path: &Path, text: &str) -> Arc<Self> {
        Arc::new(Self { path: path.into(), text: text.trim_start_matches('\u{feff}').into() })
    }

    /// This error shows no source, since any part of text that does not parse could be a secret.
    pub(super) fn syntax_error(&self, offset: usize, cause: &str) -> ConfigError {
        let (line, before) = self.position(offset);
        let column = before.chars().count() + 1;
        let hint = self.text.lines().nth(line - 1).and_then(lookalike_hint);
        let hint = hint.map(|hint| format!("; {hint}")).unwrap_or_default();
        let message =
            format!("{}:{line}:{column}: invalid TOML: {cause}{hint}", self.path.display());
        ConfigError { message, snippet: None, marked: None }
    }

    /// The number of the line that holds `offset`, and that line's text up to it.
    fn position(&self, offset: usize) -> (usize, &str) {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        (before.matches('\n').count() + 1, before.rsplit('\n').next().unwrap_or_default())
    }
}

/// Where a key or a value is in the file. The text there must be safe to show.
#[derive(Clone)]
pub(super) struct Place {
    pub(super) file: Arc<File>,
    pub(super) span: Range<usize>,
}

impl Place {
    /// `FILE:LINE`
    pub(super) fn line(&self) -> String {
        format!("{}:{}", self.file.path.display(), self.file.position(self.span.start).0)
    }

    /// An error that shows this text. The rest of the line is left out if it could hold a secret.
    pub(super) fn error(&self, cause: impl Display) -> ConfigError {
        let File { path, text } = &*self.file;
        let (line, before) = self.file.position(self.span.start);
        let column = before.chars().count();
        let before = if before.contains(['"', '\'', ',']) { "… " } else { before };
        let marked = text[self.span.clone()].lines().next().unwrap_or_default();
        let after = match text[self.span.end..].lines().next().unwrap_or_default().trim_end() {
            rest @ ("" | "]") => rest,
            _ => " …",
        };
        // miette turns tabs into spaces, and prints the other control characters as they are.
        let [before, marked] = [before, marked].map(|part| {
            escape(part, |c| if c == '\t' { c.into() } else { c.escape_unicode().to_string() })
        });
        let (name, text) = (path.display().to_string(), [&before, &marked, after].concat());
        ConfigError {
            message: format!("{name}:{line}: {cause}"),
            marked: Some((before.len(), marked.len()).into()),
            snippet: Some(Arc::new(Snippet { name, text, line, column })),
        }
    }
}

/// Where a table's keys are, for an error that is found after the file has been read.
#[derive(Clone, Debug)]
pub(super) struct Places {
    pub(super) keys: Vec<(String, Place)>,
    /// Where to report an error that belongs to no key in the table.
    pub(super) otherwise: Place,
}

impl Places {
    pub(super) fn of(&self, key: &str) -> &Place {
        self.keys.iter().find(|(name, _)| name == key).map_or(&self.otherwise, |(_, place)| place)
    }
}

impl fmt::Debug for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{:?}", self.file.path.display(), self.span)
    }
}

#[derive(Debug)]
struct Snippet {
    name: String,
    text: String,
    line: usize,
    column: usize,
}

impl SourceCode for Snippet {
    fn read_span<'a>(
        &'a self,
        _: &SourceSpan,
        _: usize,
        _: usize,
    ) -> Result<Box<dyn SpanContents<'a> + 'a>, MietteError> {
        let (name, text, all) = (self.name.clone(), self.text.as_bytes(), 0..self.text.len());
        Ok(Box::new(MietteSpanContents::new_named(
            name,
            text,
            all.into(),
            self.line - 1,
            self.column,
            1,
        )))
    }
}

/// A question that offers the nearest of `known` or, if none is near, a list of them.
pub(super) fn suggest(written: &str, known: &[&str]) -> String {
    match nearest(written, known.iter().copied()) {
        Some(name) => format!("did you mean {name:?}?"),
        None if known.is_empty() => "none is expected here".into(),
        None => format!("expected one of: {}", known.join(", ")),
    }
}

//! Walks parsed TOML and keeps each value's place in the file, so that an error can show its line.
//!
//! Serde is not used here because its errors quote the value, which may be a secret.

use std::{fmt::Display, num::NonZeroU32, path::PathBuf, sync::Arc, time::Duration};

use sendoff_core::text::{parse_duration, parse_rate};
use toml::{
    Spanned,
    de::{DeString, DeTable, DeValue},
};

use super::{
    ConfigError, Result,
    error::{File, Place, Places, suggest},
    unknown_key,
};

pub(super) fn parse(file: &File) -> Result<DeTable<'_>> {
    let parsed = DeTable::parse(&file.text).map(Spanned::into_inner);
    parsed
        .map_err(|error| file.syntax_error(error.span().unwrap_or_default().start, error.message()))
}

/// A table in which every key is known.
pub(super) struct Table<'a> {
    entries: Vec<Node<'a>>,
}

impl<'a> Table<'a> {
    pub(super) fn root(file: &'a Arc<File>, table: &'a DeTable<'a>, keys: &[&str]) -> Result<Self> {
        Self::new(entries(file, table), keys)
    }

    fn new(entries: Vec<Node<'a>>, keys: &[&str]) -> Result<Self> {
        if let Some(unknown) = entries.iter().find(|node| !keys.contains(&node.key())) {
            return Err(unknown.place().error(unknown_key(unknown.key(), keys)));
        }
        Ok(Self { entries })
    }

    pub(super) fn get(&self, key: &str) -> Option<Node<'a>> {
        self.entries.iter().find(|node| node.key() == key).copied()
    }

    /// Reads the value of `key`, if it is there.
    pub(super) fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(Node<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    pub(super) fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.read(key, |node| node.choice(choices))
    }

    pub(super) fn places(&self, otherwise: Place) -> Places {
        let keys = self.entries.iter().map(|node| (node.key().into(), node.place()));
        Places { keys: keys.collect(), otherwise }
    }

    /// Reads each entry of the table under `key`, whose own keys are the user's to choose.
    pub(super) fn read_each<T>(
        &self,
        key: &str,
        read: impl FnMut(Node<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.read(key, Node::entries)?.into_iter().flatten().map(read).collect()
    }
}

/// In the order of the file, so that the first mistake is the one reported.
pub(super) fn entries<'a>(file: &'a Arc<File>, table: &'a DeTable<'a>) -> Vec<Node<'a>> {
    let mut nodes: Vec<_> = table.iter().map(|(key, value)| Node { file, key, value }).collect();
    nodes.sort_by_key(|node| node.key.span().start);
    nodes
}

/// A value, with the key that it stands under.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    file: &'a Arc<File>,
    key: &'a Spanned<DeString<'a>>,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Node<'a> {
    pub(super) fn key(self) -> &'a str {
        self.key.get_ref()
    }

    pub(super) fn value(self) -> &'a DeValue<'a> {
        self.value.get_ref()
    }

    /// Where the key is.
    pub(super) fn place(self) -> Place {
        Place { file: self.file.clone(), span: self.key.span() }
    }

    /// An error that shows the key, and never the value.
    pub(super) fn bad_key(self, cause: impl Display) -> ConfigError {
        self.place().error(format!("{}: {cause}", self.key().escape_debug()))
    }

    /// An error that shows the value, for keys that never hold a secret.
    pub(super) fn bad_value(self, cause: impl Display) -> ConfigError {
        let place = Place { span: self.value.span(), ..self.place() };
        place.error(format!("{}: {cause}", self.key().escape_debug()))
    }

    pub(super) fn expected(self, what: &str) -> ConfigError {
        self.bad_key(format!("expected {what}, found a TOML {}", self.value().type_str()))
    }

    pub(super) fn child(self, key: &str) -> Option<Self> {
        self.entries().ok()?.into_iter().find(|node| node.key() == key)
    }

    /// A key that this table must have, with an `example` of its value for the error.
    pub(super) fn need(self, key: &str, example: &str) -> Result<Self> {
        let missing = || self.bad_key(format!("{key} is missing; add one like {key} = {example}"));
        self.child(key).ok_or_else(missing)
    }

    pub(super) fn entries(self) -> Result<Vec<Self>> {
        Ok(entries(self.file, self.value().as_table().ok_or_else(|| self.expected("a table"))?))
    }

    pub(super) fn table(self, keys: &[&str]) -> Result<Table<'a>> {
        Table::new(self.entries()?, keys)
    }

    /// Reads each item of a list. A single value is a list of one.
    pub(super) fn list<T>(self, read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self.value().as_array().map_or(std::slice::from_ref(self.value), |list| list);
        items.iter().map(|value| Self { value, ..self }).map(read).collect()
    }

    /// A string, where `what` says what it should have been.
    pub(super) fn text_like(self, what: &str) -> Result<&'a str> {
        self.value().as_str().ok_or_else(|| self.expected(what))
    }

    pub(super) fn text(self) -> Result<&'a str> {
        self.text_like("text in quotes")
    }

    pub(super) fn string(self) -> Result<String> {
        self.text().map(String::from)
    }

    /// The folder of the configuration.
    pub(super) fn folder(self) -> PathBuf {
        self.file.path.with_file_name("")
    }

    /// A path, which starts from the folder of the configuration if it is relative.
    pub(super) fn path(self) -> Result<PathBuf> {
        Ok(self.folder().join(self.text()?))
    }

    pub(super) fn boolean(self) -> Result<bool> {
        self.value().as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub(super) fn number(self, min: u32, max: u32) -> Result<u32> {
        let digits = self.value().as_integer().ok_or_else(|| self.expected("a whole number"))?;
        let number = u32::from_str_radix(digits.as_str(), digits.radix()).ok();
        number
            .filter(|number| (min..=max).contains(number))
            .ok_or_else(|| self.bad_value(format!("must be from {min} to {max}")))
    }

    /// A number that fits a PostgreSQL integer.
    pub(super) fn count(self, min: u32) -> Result<u32> {
        self.number(min, i32::MAX.cast_unsigned())
    }

    pub(super) fn positive(self) -> Result<NonZeroU32> {
        Ok(NonZeroU32::new(self.count(1)?).expect("it is at least 1"))
    }

    pub(super) fn duration(self) -> Result<Duration> {
        let text = self.text_like("a duration like \"15s\"")?;
        parse_duration(text).map_err(|error| self.bad_value(error))
    }

    pub(super) fn rate(self) -> Result<f64> {
        parse_rate(self.text_like("a rate like \"50/s\"")?).map_err(|error| self.bad_value(error))
    }

    pub(super) fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T> {
        let text = self.text()?;
        let chosen = choices.iter().find(|(name, _)| *name == text);
        chosen.map(|&(_, value)| value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            self.bad_value(format!("unknown value {text:?}; {}", suggest(text, &names)))
        })
    }
}

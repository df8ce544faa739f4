//! The fields of a query string and a form, to read and to make links from.

use std::{fmt, str::FromStr};

use axum::extract::{FromRequest, Request};

use super::page::Failure;
use crate::{Problem, input::receive};

/// A form's size limit, which fits many pages of ticked ids when they are percent-encoded twice.
const MAX_FORM: usize = 1 << 20;
/// The sign-in form's limit is smaller, because anyone can send it.
const MAX_LOGIN_FORM: usize = 8 * 1024;
/// A field whose value is itself a query string. A button can send only one field, and a browser
/// would change the line breaks in a key or id that was not encoded.
const NESTED: &str = "with";
/// How many earlier pages' cursors a link keeps, for going back.
const MAX_CURSORS: usize = 200;

/// A request's fields, in order. `Display` writes them as a query string.
#[derive(Clone, Default)]
pub(crate) struct Params(Vec<(String, String)>);

impl<S: Send + Sync> FromRequest<S> for Params {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let query = request.uri().query().unwrap_or_default().to_owned();
        let most = if request.uri().path() == "/login" { MAX_LOGIN_FORM } else { MAX_FORM };
        let body = receive(request.into_body(), most).await?;
        let mut fields = Vec::new();
        for (name, value) in [query.as_bytes(), &body].into_iter().flat_map(form_urlencoded::parse)
        {
            if name == NESTED {
                fields.extend(form_urlencoded::parse(value.as_bytes()).into_owned());
            } else {
                fields.push((name.into(), value.into()));
            }
        }
        match fields.iter().find(|(_, value)| value.contains('\0')) {
            Some((name, _)) => {
                Err(Problem::invalid(name.as_str(), "it has a NUL character").into())
            }
            None => Ok(Self(fields)),
        }
    }
}

impl Params {
    /// The fields of a query string alone, unchecked.
    pub(crate) fn of_query(query: &str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    pub(crate) fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |field| field.0 == name).map(|field| field.1.as_str())
    }

    /// A field's value. An empty one counts as missing.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.all(name).find(|value| !value.is_empty())
    }

    pub(crate) fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    /// Whether a field has this value. A missing one has the empty value.
    pub(crate) fn has(&self, name: &str, value: &str) -> bool {
        self.text(name) == value
    }

    pub(crate) fn required(&self, name: &str) -> Result<&str, Problem> {
        self.get(name).ok_or_else(|| Problem::invalid(name, "it is needed"))
    }

    pub(crate) fn read<T, E: fmt::Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Problem> {
        self.get(name)
            .map(|text| parse(text.trim()))
            .transpose()
            .map_err(|it| Problem::invalid(name, it))
    }

    pub(crate) fn parse<T: FromStr<Err: fmt::Display>>(
        &self,
        name: &str,
    ) -> Result<Option<T>, Problem> {
        self.read(name, str::parse)
    }

    /// A copy with one field set.
    pub(crate) fn with(&self, name: &str, value: impl fmt::Display) -> Self {
        self.without(name).and(name, value)
    }

    /// Adds a field, beside any others of its name.
    pub(crate) fn and(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.0.push((name.into(), value.to_string()));
        self
    }

    /// The fields of the page at `cursor`. Cursors only lead on, so those of the pages before it follow.
    pub(crate) fn next_page(&self, name: &str, cursor: impl fmt::Display) -> Self {
        self.all(name).take(MAX_CURSORS).fold(self.with(name, cursor), |it, old| it.and(name, old))
    }

    pub(crate) fn previous_page(&self, name: &str) -> Self {
        self.all(name).skip(1).fold(self.without(name), |it, old| it.and(name, old))
    }

    pub(crate) fn without(&self, name: &str) -> Self {
        Self(self.0.iter().filter(|field| field.0 != name).cloned().collect())
    }

    pub(crate) fn only(&self, names: &[&str]) -> Self {
        Self(self.0.iter().filter(|field| names.contains(&field.0.as_str())).cloned().collect())
    }
}

impl fmt::Display for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.0).finish())
    }
}

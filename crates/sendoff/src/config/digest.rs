//! Telling whether two files give a queue the same destination.
//!
//! This goes by the keys and values of the destination's table, whatever they are, so it covers every
//! kind of destination. The layout of the file and the order of its keys make no difference.

use std::{
    collections::BTreeMap,
    fmt::{self, Write},
    fs,
    path::PathBuf,
};

use sha2::{Digest, Sha256};
use toml::de::DeValue;

use super::{Config, QueueConfig, document::Node};

/// A destination's table, in two forms.
#[derive(Clone, Default)]
pub(super) struct Written {
    /// Without the places where a secret may have been written out.
    public: String,
    whole: Sha256,
    secret_files: Vec<PathBuf>,
}

impl Written {
    pub(super) fn new(table: Node) -> Self {
        let mut written = Self { secret_files: secret_files(table), ..Self::default() };
        written.add(table, false, 0);
        written
    }

    /// Tables within the destination's, such as `headers`, can have any text, so theirs `is_private`.
    fn add(&mut self, node: Node, is_private: bool, depth: usize) {
        let key = node.key();
        let mut write = |public: &str, whole: &str| {
            _ = write!(self.public, "{depth}{key:?}{public:?}");
            self.whole.update(format!("{depth}{key:?}{whole:?}"));
        };
        match node.value() {
            DeValue::String(text) if is_private && !["env", "file"].contains(&key) => {
                write("", text)
            }
            DeValue::String(text) => write(&without_credentials(text), text),
            DeValue::Array(_) => {
                let items = node.list(Ok).unwrap_or_default();
                items.into_iter().for_each(|item| self.add(item, is_private, depth));
            }
            DeValue::Table(_) => {
                write("", "");
                let mut entries = node.entries().unwrap_or_default();
                entries.sort_by_key(|entry| entry.key());
                entries.into_iter().for_each(|entry| self.add(entry, depth > 0, depth + 1));
            }
            DeValue::Integer(number) => write(number.as_str(), number.as_str()),
            DeValue::Float(number) => write(number.as_str(), number.as_str()),
            DeValue::Boolean(flag) => write(&flag.to_string(), &flag.to_string()),
            DeValue::Datetime(time) => write(&time.to_string(), &time.to_string()),
        }
    }
}

impl fmt::Debug for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Written").finish_non_exhaustive()
    }
}

/// Of a URL, only the scheme, host and port, since any other part can be a secret. Other text stays as it is.
fn without_credentials(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.into() };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    format!("{scheme}://{}", authority.rsplit('@').next().unwrap_or_default())
}

/// The path in each `{ file = ... }` at or under `node`.
pub(super) fn secret_files(node: Node) -> Vec<PathBuf> {
    match node.value() {
        DeValue::String(_) if node.key() == "file" => node.path().into_iter().collect(),
        DeValue::Array(_) => node.list(Ok).into_iter().flatten().flat_map(secret_files).collect(),
        DeValue::Table(_) => node.entries().into_iter().flatten().flat_map(secret_files).collect(),
        _ => Vec::new(),
    }
}

#[doc(hidden)]
impl Config {
    /// A digest of each queue's destination that is safe to store. No secret goes into it.
    pub fn destination_digests(&self) -> BTreeMap<String, String> {
        let digest = |QueueConfig { queue, written, .. }: &QueueConfig| {
            let hash = Sha256::digest(&written.public);
            let short = u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]);
            (queue.name.clone(), format!("{short:08x}"))
        };
        self.queues.iter().map(digest).collect()
    }

    /// A digest of the whole of each queue's destination, with what its secrets' files hold now. It
    /// must stay in memory, since it can confirm a guess at a secret.
    pub fn secret_digests(&self) -> BTreeMap<String, [u8; 32]> {
        let digest = |QueueConfig { queue, written, .. }: &QueueConfig| {
            // Reading a pipe would use up what it holds.
            let files = written.secret_files.iter().filter(|path| path.is_file());
            let contents = files.map(|path| Sha256::digest(fs::read(path).unwrap_or_default()));
            let whole = contents.fold(written.whole.clone(), Digest::chain_update);
            (queue.name.clone(), whole.finalize().into())
        };
        self.queues.iter().map(digest).collect()
    }

    /// The files that it names as holding secrets or other values.
    pub fn secret_files(&self) -> &[PathBuf] {
        &self.secret_files
    }
}

#[test]
fn a_url_loses_its_user_password_path_and_query() {
    assert_eq!(without_credentials("amqp://me:p@ss@host:1/vhost?key=1#x"), "amqp://host:1");
}

//! `[queues.NAME.webhooks.portal]`.

use std::{fs, path::PathBuf};

use super::{Result, document::Node, error::Place};
use crate::webhooks::{InvalidOptions, Logo, PortalOptions};

const KEYS: &[&str] = &["name", "logo_file", "event_types", "frame_origins"];

/// A portal whose logo has not been read.
#[derive(Clone, Debug, Default)]
pub(super) struct PortalConfig {
    options: PortalOptions,
    logo_file: Option<(PathBuf, Place)>,
}

impl PortalConfig {
    pub(super) fn read(node: Node) -> Result<Self> {
        let table = node.table(KEYS)?;
        let event_type = |entry: Node| {
            let what = "a description, after a topic in quotes like \"invoice.paid\"";
            Ok((entry.key().to_owned(), entry.text_like(what)?.to_owned()))
        };
        let origins = table.read("frame_origins", |node| node.list(Node::string))?;
        let options = PortalOptions {
            name: table.read("name", Node::string)?,
            logo: None,
            event_types: table.read_each("event_types", event_type)?,
            frame_origins: origins.unwrap_or_default(),
        };
        if let Err(error @ InvalidOptions::Setting { field, .. }) = options.check() {
            return Err(table.places(node.place()).of(field).error(error));
        }
        let logo_file = table.read("logo_file", |node| Ok((node.path()?, node.place())))?;
        Ok(Self { options, logo_file })
    }

    /// Reads the logo.
    pub(super) fn options(&self) -> Result<PortalOptions> {
        let read = |(path, place): &(PathBuf, Place)| {
            let unread = |error| format!("logo_file: cannot read {}: {error}", path.display());
            let image = fs::read(path).map_err(|error| place.error(unread(error)))?;
            Logo::new(&image).map_err(|error| place.error(error))
        };
        let logo = self.logo_file.as_ref().map(read).transpose()?;
        Ok(PortalOptions { logo, ..self.options.clone() })
    }
}

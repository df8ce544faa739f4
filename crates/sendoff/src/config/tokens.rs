//! `[tokens.NAME]`: a token that has its name in the audit log.

use super::{Result, document::Node, setting::Setting};
use crate::access::{Role, Token, Tokens};

#[derive(Clone, Debug)]
pub(super) struct TokenConfig {
    name: String,
    role: Role,
    secret: Setting<Token>,
}

impl TokenConfig {
    pub(super) fn read(node: Node) -> Result<Self> {
        node.table(&["role", "secret"])?;
        let name = node.key();
        if name.trim().is_empty() || name.contains(char::is_control) {
            return Err(node.bad_key("a token's name cannot be blank or have a control character"));
        }
        Ok(Self {
            name: name.into(),
            role: node
                .need("role", "\"read\"")?
                .choice(&Role::ALL.map(|role| (role.name(), role)))?,
            secret: Setting::read_secret(node.need("secret", "{ env = \"NAME\" }")?)?,
        })
    }

    /// Reads the secret.
    pub(super) fn add_to(&self, tokens: Tokens) -> Result<Tokens> {
        let added = tokens.with(&self.name, self.role, self.secret.resolve()?);
        added.map_err(|error| self.secret.place.error(error))
    }
}

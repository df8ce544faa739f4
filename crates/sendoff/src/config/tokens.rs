//! `[tokens.NAME]`: a token that has its name in the audit log.

use super::{Result, document::Node, setting::Setting};
use crate::access::{Role, Token, Tokens};

#[derive(Clone, Debug)]
pub(super) struct TokenConfig {
    name: String,
    role: Role,
    secret: Setting<Token>,
    confined_to: Option<Vec<String>>,
}

impl TokenConfig {
    pub(super) fn read(node: Node) -> Result<Self> {
        let table = node.table(&["role", "secret", "queues", "topics"])?;
        let name = node.key();
        if name.trim().is_empty() || name.contains(char::is_control) {
            return Err(node.bad_key("a token's name cannot be blank or have a control character"));
        }
        let role =
            node.need("role", "\"read\"")?.choice(&Role::ALL.map(|role| (role.name(), role)))?;
        let confine = |node| read_confinement(node, role);
        Ok(Self {
            name: name.into(),
            role,
            confined_to: table.read("queues", confine)?.or(table.read("topics", confine)?),
            secret: Setting::read_secret(node.need("secret", "{ env = \"NAME\" }")?)?,
        })
    }

    /// Reads the secret.
    pub(super) fn add_to(&self, tokens: Tokens) -> Result<Tokens> {
        let added = tokens.with_confined(
            &self.name,
            self.role,
            self.secret.resolve()?,
            self.confined_to.clone(),
        );
        added.map_err(|error| self.secret.place.error(error))
    }
}

fn read_confinement(node: Node, role: Role) -> Result<Vec<String>> {
    if role.confined_by() != Some(node.key()) {
        let roles = Role::ALL.into_iter().filter(|it| it.confined_by() == Some(node.key()));
        let roles = Vec::from_iter(roles.map(Role::name)).join(" or ");
        return Err(node.bad_key(format!("this confines only a token with the role {roles}")));
    }
    let names = node.list(Node::string)?;
    if names.is_empty() {
        return Err(node.bad_key("the list is empty, so the token could do nothing"));
    } else if node.key() == "queues" && names.iter().any(|name| name.contains('*')) {
        return Err(node.bad_value("a pattern does not work here; name each queue"));
    }
    Ok(names)
}

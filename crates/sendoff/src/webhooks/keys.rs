//! Encrypts what is secret in an endpoint, with AES-256-GCM.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hmac,
    rand::{self, SystemRandom},
};
use sendoff_destinations::http::webhooks::Recipient;
use sendoff_postgres::operations::webhooks::EndpointRow;
use serde::{Deserialize, Serialize};

use super::{Result, WebhooksError, invalid};

/// A key for the endpoints of a webhooks queue, parsed from 32 bytes in base64.
#[derive(Clone)]
pub struct EncryptionKey {
    id: String,
    cipher: Arc<LessSafeKey>,
}

/// Text that is not an [`EncryptionKey`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the key is not 32 bytes in base64; make one with: openssl rand -base64 32")]
pub struct InvalidKey;

impl EncryptionKey {
    /// Names the key in the database and in errors, and reveals nothing of it.
    pub fn id(&self) -> &str {
        &self.id
    }
}

impl FromStr for EncryptionKey {
    type Err = InvalidKey;

    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        let bytes = BASE64_STANDARD.decode(text.trim()).map_err(|_| InvalidKey)?;
        let cipher =
            LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &bytes).map_err(|_| InvalidKey)?);
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &bytes), b"sendoff key id");
        Ok(Self { id: hex(&tag.as_ref()[..6]), cipher: cipher.into() })
    }
}

impl fmt::Debug for EncryptionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EncryptionKey").field(&self.id).finish()
    }
}

/// What is secret in an endpoint. A URL is, since its path or query is often a credential.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Secrets {
    pub(super) url: String,
    pub(super) headers: BTreeMap<String, String>,
    pub(super) secret: String,
    /// The secrets that it has replaced, each with the time until which it signs too.
    pub(super) previous: Vec<(String, Timestamp)>,
}

impl Secrets {
    /// The endpoint as it is sent to now.
    pub(super) fn recipient(&self) -> Result<Recipient> {
        let secret = |text: &str| text.parse().map_err(|error| invalid("secret", error));
        let url = self.url.parse().map_err(|error| invalid("url", error))?;
        let mut recipient = Recipient::new(url, secret(&self.secret)?);
        for (text, _) in self.still_signing() {
            recipient.add_secret(secret(text)?);
        }
        for (name, value) in &self.headers {
            recipient.add_header(name, value).map_err(|error| invalid("headers", error))?;
        }
        Ok(recipient)
    }

    pub(super) fn still_signing(&self) -> impl Iterator<Item = &(String, Timestamp)> {
        self.previous.iter().filter(|(_, until)| *until > Timestamp::now())
    }
}

/// A queue's keys. The first encrypts.
pub(super) struct Keys(Vec<EncryptionKey>);

impl Keys {
    pub(super) fn new(first: &EncryptionKey, others: &[EncryptionKey]) -> Self {
        Self([first].into_iter().chain(others).cloned().collect())
    }

    pub(super) fn ids(&self) -> Vec<&str> {
        self.0.iter().map(EncryptionKey::id).collect()
    }

    pub(super) fn seal(&self, queue: &str, row: &mut EndpointRow, secrets: &Secrets) {
        let (EncryptionKey { id, cipher }, nonce) = (&self.0[0], random::<NONCE_LEN>());
        let mut bytes = serde_json::to_vec(secrets).expect("strings always serialize");
        let sealed = cipher.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            owner(queue, row),
            &mut bytes,
        );
        sealed.expect("it is far below the cipher's limit");
        (row.key_id, row.sealed) =
            (id.clone(), BASE64_STANDARD.encode([&nonce[..], &bytes].concat()));
    }

    pub(super) fn open(&self, queue: &str, row: &EndpointRow) -> Result<Secrets> {
        let open = |key: &EncryptionKey| {
            let mut bytes = BASE64_STANDARD.decode(&row.sealed).ok()?;
            let (nonce, sealed) = bytes.split_first_chunk_mut()?;
            let nonce = Nonce::assume_unique_for_key(*nonce);
            serde_json::from_slice(key.cipher.open_in_place(nonce, owner(queue, row), sealed).ok()?)
                .ok()
        };
        let key = self.0.iter().find(|key| key.id == row.key_id);
        key.and_then(open).ok_or_else(|| WebhooksError::Key(row.key_id.clone()))
    }
}

/// This is authenticated with the secrets, so that they cannot be copied to another endpoint's row.
fn owner(queue: &str, row: &EndpointRow) -> Aad<String> {
    Aad::from([queue, &row.tenant, &row.id].join("\0"))
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    rand::SecureRandom::fill(&SystemRandom::new(), &mut bytes)
        .expect("the system has random numbers");
    bytes
}

fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|it| char::from_digit(it.into(), 16))
        .collect()
}

/// A prefix, and so many random bytes in hexadecimal.
pub(super) fn new_id<const N: usize>(prefix: &str) -> String {
    format!("{prefix}_{}", hex(&random::<N>()))
}

pub(super) fn new_secret() -> String {
    format!("whsec_{}", BASE64_STANDARD.encode(random::<32>()))
}

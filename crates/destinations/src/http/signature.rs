//! Standard Webhooks signatures.

use std::{fmt, str::FromStr};

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use http::HeaderValue;
use ring::hmac;

use super::Error;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// A signing key, parsed as the official verifiers do: base64, after an optional `whsec_`.
#[derive(Clone)]
pub struct Secret(hmac::Key);

impl FromStr for Secret {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match BASE64.decode(text.strip_prefix("whsec_").unwrap_or(text)) {
            Ok(key) if !key.is_empty() => Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, &key))),
            _ => Err(Error::Secret),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// The `webhook-signature` header. It covers the id as it is sent, since that is what a verifier sees.
pub(super) fn sign(
    secrets: &[Secret],
    id: &HeaderValue,
    timestamp: &HeaderValue,
    body: &[u8],
) -> HeaderValue {
    let mut signatures = String::with_capacity(48 * secrets.len());
    for Secret(key) in secrets {
        let mut mac = hmac::Context::with_key(key);
        for part in [id.as_bytes(), b".", timestamp.as_bytes(), b".", body] {
            mac.update(part);
        }
        signatures.push_str(if signatures.is_empty() { "v1," } else { " v1," });
        BASE64.encode_string(mac.sign(), &mut signatures);
    }
    signatures.try_into().expect("base64 is valid in a header")
}

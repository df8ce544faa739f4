//! How a queue's portal presents itself.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::InvalidOptions;

/// The most bytes in a logo, which is part of every page.
const MAX_LOGO: usize = 64 << 10;
/// An endpoint can take no more topics than this.
const MAX_EVENT_TYPES: usize = 200;

/// The settings of `[queues.NAME.webhooks.portal]`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PortalOptions {
    /// The application's name.
    pub name: Option<String>,
    /// The application's logo.
    pub logo: Option<Logo>,
    /// The topics that a customer can choose from, each with a description, in the order shown.
    pub event_types: Vec<(String, String)>,
    /// The origins whose pages may show the portal in a frame, like `https://app.example.com`.
    pub frame_origins: Vec<String>,
}

impl PortalOptions {
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), InvalidOptions> {
        let is_text = |it: &str| (1..=255).contains(&it.len()) && !it.contains(char::is_control);
        let (field, problem) = if !self.name.as_deref().is_none_or(is_text) {
            ("name", "must be one line of 1 to 255 bytes")
        } else if self.event_types.len() > MAX_EVENT_TYPES
            || !self.event_types.iter().all(|(topic, _)| is_text(topic))
        {
            ("event_types", "must be at most 200 topics, each one line of 1 to 255 bytes")
        } else if !self.frame_origins.iter().all(|it| is_origin(it)) {
            (
                "frame_origins",
                "must each be like \"https://app.example.com\" or \"https://*.example.com\", with no path",
            )
        } else {
            return Ok(());
        };
        Err(InvalidOptions::Setting { field, problem })
    }
}

/// Origins go into a content security policy, so this admits nothing that has a meaning there.
fn is_origin(text: &str) -> bool {
    let Some(("http" | "https", rest)) = text.split_once("://") else { return false };
    let (host, port) = rest.split_once(':').unwrap_or((rest, "0"));
    let is_label = |it: &str| {
        !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    host.strip_prefix("*.").unwrap_or(host).split('.').all(is_label)
        && is_label(port)
        && port.parse::<u16>().is_ok()
}

/// An image for the top of the portal's pages.
#[derive(Clone)]
pub struct Logo(String);

impl Logo {
    /// Takes the bytes of a PNG, JPEG, WebP or SVG image of up to 64 KiB.
    pub fn new(image: &[u8]) -> Result<Self, InvalidOptions> {
        let kind = match image {
            _ if image.len() > MAX_LOGO => None,
            [0x89, b'P', b'N', b'G', ..] => Some("png"),
            [0xff, 0xd8, 0xff, ..] => Some("jpeg"),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("webp"),
            _ => str::from_utf8(image).is_ok_and(|it| it.contains("<svg")).then_some("svg+xml"),
        };
        let problem = "must be a PNG, JPEG, WebP or SVG image of at most 64 KiB";
        let kind = kind.ok_or(InvalidOptions::Setting { field: "logo_file", problem })?;
        Ok(Self(format!("data:image/{kind};base64,{}", BASE64_STANDARD.encode(image))))
    }

    /// The image as a `data:` URL.
    pub fn url(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Logo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Logo").finish_non_exhaustive()
    }
}

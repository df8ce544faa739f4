//! Files: the configuration, JSON Lines to enqueue, and the archive.

use std::io::{Cursor, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use miette::{GraphicalReportHandler, GraphicalTheme};
use sendoff::{Archived, Due, archive::BucketUrl, client::Time, config::Config};
use sendoff_archive::{Lines, Reader, Source};
use serde_json::Value;

use crate::{CANARY, assert_safe, fields, has_canary, http::RUNTIME, message};

/// Checks that an error names its line and renders, and that CRLF and a byte-order mark change nothing.
pub(crate) fn config(input: &[u8]) {
    if has_canary(input) {
        return;
    }
    let [text] = fields(input).map(|text| text.replace('|', "\n"));
    let read = |text: &str| match Config::parse("sendoff.toml", text) {
        Ok(config) => Some((config.declarations(), config.limits, config.lease, config.retention)),
        Err(error) => {
            let (summary, mut drawn) = (error.to_string(), String::new());
            assert_safe(&summary);
            let line: usize = summary.split(':').nth(1).unwrap().parse().unwrap();
            assert!((1..=text.split('\n').count()).contains(&line), "{summary}");
            let plain =
                GraphicalReportHandler::new_themed(GraphicalTheme::none()).with_wrap_lines(false);
            plain.render_report(&mut drawn, &error).unwrap();
            assert_safe(&drawn.replace('\n', ""));
            None
        }
    };
    let clean = read(&text);
    if !text.contains('\r') && !text.contains("'''") && !text.contains(r#"""""#) {
        assert_eq!(read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), clean);
    }
}

/// Checks that an accepted line gives the same fields as a plain JSON reader finds in it.
pub(crate) fn line(input: &[u8]) {
    let Ok(ours) = crate::line::parse(input) else { return };
    // A payload is passed on as it is, even with a number or a depth that this reader refuses.
    let Ok(theirs) = serde_json::from_slice::<Value>(input) else { return };
    assert_eq!(theirs["topic"], ours.topic);
    assert_eq!(theirs["ordering_key"].as_str(), ours.ordering_key.as_deref());
    assert_eq!(theirs["tenant"].as_str(), ours.tenant.as_deref());
    assert_eq!(theirs["id"].as_str(), ours.id.as_deref());
    let canonical = theirs["payload"].as_str().filter(|_| !theirs["attempts"].is_null());
    if let Some(encoded) = theirs["payload_base64"].as_str().or(canonical) {
        assert_eq!(BASE64_STANDARD.encode(&ours.payload), encoded);
    } else if let Some(text) = theirs["payload_text"].as_str() {
        assert_eq!(ours.payload, text.as_bytes());
    } else {
        assert_eq!(serde_json::from_slice::<Value>(&ours.payload).unwrap(), theirs["payload"]);
    }
}

/// Any message comes back whole from its canonical JSON and from an archive. An archive that is cut
/// short is an error.
pub(crate) fn envelope(input: &[u8]) {
    let (sent, mut json) = (message(input), Vec::new());
    sent.write_json(&mut json);
    let read = crate::line::parse(&json).unwrap();
    assert_eq!((read.id.as_ref(), &read.topic), (Some(&sent.id), &sent.topic));
    assert_eq!((&read.payload[..], &read.metadata), (&sent.payload[..], &sent.metadata));
    assert_eq!(
        (&read.ordering_key, &read.content_type),
        (&sent.ordering_key, &Some(sent.content_type.clone()))
    );
    assert_eq!(read.payload_version, Some(sent.payload_version));
    assert_eq!(read.available_at, Some(Due::At(Time(sent.available_at.as_microsecond()))));

    let archived = Archived { envelope: sent, position: 1, history: Vec::new() };
    let mut file = GzEncoder::new(Vec::new(), Compression::fast());
    file.write_all(&lines(std::slice::from_ref(&archived))).unwrap();
    let file = file.finish().unwrap();
    assert_eq!(read_archive(&file), Some(vec![archived]));
    assert_eq!(read_archive(&file[..1 + input.len() * 31 % (file.len() - 1)]), None);
}

/// Checks that messages read from an archive survive being written and read again.
pub(crate) fn archive(input: &[u8]) {
    if let Some(messages) = read_archive(input) {
        // Times are written in microseconds, so the first writing may round them.
        let written = lines(&messages);
        let envelopes =
            |all: Vec<Archived>| all.into_iter().map(|one| (one.envelope.id, one.envelope.payload));
        assert!(envelopes(read_archive(&written).unwrap()).eq(envelopes(messages)));
    }
}

/// Checks that an archive's URL can have no password or query, and that a plain one survives printing.
pub(crate) fn bucket(input: &[u8]) {
    let [text] = fields(input);
    for with_secret in [format!("s3://app:{CANARY}@{text}"), format!("{text}?{CANARY}")] {
        assert_safe(&with_secret.parse::<BucketUrl>().unwrap_err().to_string());
    }
    // Printing leaves the prefix decoded.
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'%');
    if let (Ok(url), true) = (text.parse::<BucketUrl>(), is_plain) {
        assert_eq!(url.to_string().parse(), Ok(url));
    }
}

fn lines(messages: &[Archived]) -> Vec<u8> {
    messages
        .iter()
        .flat_map(|one| [serde_json::to_vec(one).unwrap(), vec![b'\n']].concat())
        .collect()
}

fn read_archive(file: &[u8]) -> Option<Vec<Archived>> {
    RUNTIME.block_on(async {
        let lines = Lines::new("file".into(), Cursor::new(file.to_vec())).ok()?;
        let (mut reader, mut all) = (Reader::new(Source::Lines(lines)), Vec::new());
        while let Some(batch) = reader.next_batch().await.ok()? {
            all.extend(batch);
        }
        Some(all)
    })
}

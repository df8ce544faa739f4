//! Writing archives and reading them back, with no database.

mod bucket;
mod folder;
mod reading;

use std::{
    fs,
    path::{Path, PathBuf},
};

use sendoff_archive::{Error, Reader};
use sendoff_core::{Archived, ArchivedAttempt, ArchivedDelivery, Envelope};

fn message(position: i64, payload: &[u8]) -> Archived {
    let time = "2026-03-01T09:30:00.000001Z".parse().unwrap();
    let mut envelope = Envelope::new(format!("m{position}"), "orders", payload.to_vec(), time);
    envelope.payload_version = 2;
    envelope.metadata = [("line\nbreak".into(), "é".into())].into();
    envelope.ordering_key = Some("customer-7".into());
    envelope.tenant = (position % 2 == 0).then(|| "acme".into());
    envelope.content_type = "application/octet-stream".into();
    let mut attempt = ArchivedAttempt::default();
    (attempt.number, attempt.outcome, attempt.ended_at) = (1, "delivered".into(), time);
    let delivery = ArchivedDelivery {
        queue: "q".into(),
        endpoint: (position % 2 == 0).then(|| "ep_1".into()),
        state: "delivered".into(),
        attempts: vec![attempt],
    };
    Archived { envelope, position, history: vec![delivery] }
}

fn messages(positions: impl IntoIterator<Item = i64>) -> Vec<Archived> {
    positions.into_iter().map(|position| message(position, b"body")).collect()
}

async fn drain(mut reader: Reader) -> Result<Vec<Archived>, Error> {
    let mut all = Vec::new();
    while let Some(batch) = reader.next_batch().await? {
        all.extend(batch);
    }
    Ok(all)
}

/// Every file under `path`, by name.
fn files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.into()] };
    let mut all: Vec<_> = entries.flat_map(|entry| files(&entry.unwrap().path())).collect();
    all.sort();
    all
}

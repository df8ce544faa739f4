//! The final checks: the queues drain, their counts match the ledger, and all that was pruned is
//! archived.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::Path,
};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::MultiGzDecoder;
use sendoff::{State, operate::Verb};
use sendoff_devdb::Server;
use sendoff_postgres::operations::{Status, UNDELIVERED};
use tokio::time::{Instant, sleep};

use crate::{
    ledger::Ledger,
    message::{BURST_TOPIC, HOLDING, JOBS, QUEUES, SIDE, TICK_TOPIC},
    operator,
    world::{POLL, RECOVERY_TIMEOUT, World, retry, retry_sql},
};

/// Waits for the relays to finish by themselves, and checks what they delivered and counted.
pub(crate) async fn deliveries(world: &World) -> Result<()> {
    let start = Instant::now();
    let read = || retry(|| async { Ok(world.database.status().await?) });
    let mut status = read().await?;
    while !is_drained(&status) && start.elapsed() < RECOVERY_TIMEOUT {
        for queue in HOLDING {
            operator::command_all(world, QUEUES[queue], State::Unknown, Verb::Discard).await?;
        }
        sleep(POLL).await;
        status = read().await?;
    }
    println!("The queues had {:.1?} to drain after the last fault.", start.elapsed());

    let mut ledger = world.ledger();
    ledger.check_delivery();
    for group in [&[0][..], &[1], &HOLDING, &[SIDE], &[JOBS]] {
        let names: Vec<_> = group.iter().map(|&queue| QUEUES[queue]).collect();
        let queues = status.queues.iter().filter(|queue| names.contains(&&*queue.name));
        let count = |state| queues.clone().map(|queue| queue.counts[state]).sum::<i64>();
        let (delivered, ours) = (count(State::Delivered), ledger.expected(group[0]));
        let (cancelled, dropped) =
            (count(State::Cancelled), count(State::Discarded) + count(State::Erased));
        // Only a `Requested` message can both reach the receiver and be counted as withdrawn.
        let (certain, withdrawn) = (ours.cancelled + ours.dropped, cancelled + dropped);
        let explained = (certain..=certain + ours.requested).contains(&withdrawn);
        let expired = count(State::Expired);
        let agree = delivered + withdrawn + expired == ours.messages
            && expired == ours.expiring
            && delivered <= ours.accepted
            && (explained || group == HOLDING)
            && cancelled >= ours.cancelled
            && dropped >= ours.dropped;
        let names = names.join(" and ");
        println!(
            "Queue {names}: {delivered} delivered, {cancelled} cancelled, {expired} expired and {dropped} discarded or erased, of {}.",
            ours.messages
        );
        if !agree {
            ledger.violate(format!("the queue {names} has counted otherwise than {ours:?}"));
        }
    }
    ensure!(is_drained(&status), "the queues did not drain: {}", serde_json::to_string(&status)?);
    Ok(())
}

/// Checks the server's log for broken constraints. Relays retry such a statement until it works, so
/// the bug would otherwise show only as a delay.
pub(crate) fn server_log(world: &World, server: &Server) -> Result<()> {
    let log = fs::read(server.dir().join("postgres.log"))?;
    if let Some(line) = String::from_utf8_lossy(&log).lines().find(|it| it.contains(" violates ")) {
        world.ledger().violate(format!("the database logged: {line}"));
    }
    Ok(())
}

fn is_drained(Status { queues, unsorted, unrouted, .. }: &Status) -> bool {
    let mut undelivered =
        queues.iter().flat_map(|queue| UNDELIVERED.iter().map(|&state| queue.counts[state]));
    unsorted + unrouted == 0 && undelivered.all(|count| count == 0)
}

/// Waits for retention to empty the log by itself, and checks that the archive has every message.
pub(crate) async fn archive(world: &World) -> Result<()> {
    let start = Instant::now();
    let left = retry_sql(&world.url, |client| async move {
        loop {
            let left: i64 = client.query_one("select count(*) from sendoff.log", &[]).await?.get(0);
            if left == 0 || start.elapsed() > RECOVERY_TIMEOUT {
                return Ok(left);
            }
            sleep(POLL * 2).await;
        }
    });
    let left = left.await?;
    ensure!(
        left == 0,
        "{left} messages expired, and are still in the log after {RECOVERY_TIMEOUT:?}"
    );

    let mut ledger = world.ledger();
    let lines = read(&world.archived(), &mut ledger)?;
    println!("The log was empty {:.1?} later, and the archive has {lines} lines.", start.elapsed());
    ledger.check_archive();
    Ok(())
}

/// Parses the archive without Sendoff's reader, which might share a mistake with its writer.
fn read(path: &Path, ledger: &mut Ledger) -> Result<usize> {
    #[derive(serde::Deserialize)]
    struct Line {
        topic: String,
        payload: String,
    }

    let mut lines = 0;
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            lines += read(&entry?.path(), ledger)?;
        }
    } else if path.to_string_lossy().ends_with(".jsonl.gz") {
        for line in BufReader::new(MultiGzDecoder::new(File::open(path)?)).lines() {
            let Line { topic, payload } = serde_json::from_str(&line?)?;
            if ![TICK_TOPIC, BURST_TOPIC].contains(&&*topic) {
                ledger.archived(&serde_json::from_slice(&BASE64_STANDARD.decode(payload)?)?);
            }
            lines += 1;
        }
    }
    Ok(lines)
}

//! Changes to a running relay's file, which it takes up on SIGHUP.

use anyhow::{Result, bail, ensure};
use fastrand::Rng;

use crate::{
    config::Version,
    ledger::files::path,
    message::now_micros,
    operator::{apply_next, check_settings},
    schedules::EVERY_SECOND,
    world::World,
};

/// Texts to replace in a file. The reader of the file finds the first mistake, that of secrets the
/// second, and the database the third.
const MISTAKES: [(&str, &str); 3] =
    [("shutdown_grace", "mistake"), ("'secret'", "'mistake'"), (EVERY_SECOND, "mistake")];

/// Gives a relay a new URL and secret.
pub(crate) async fn destination(world: &World, relay: usize) -> Result<()> {
    let applied = world.applied.lock().await;
    revise(world, relay, *applied).await
}

/// Gives a relay the next version of the policies too, which it must store.
pub(crate) async fn policy(world: &World, relay: usize, random: Rng) -> Result<()> {
    let mut applied = world.applied.lock().await;
    let next = Version(applied.0 + 1);
    // If the database went down now, this relay's lease would end, and the others could store their own policies.
    let server = world.server.lock().await;
    revise(world, relay, next).await?;
    check_settings(world, next).await?;
    drop(server);
    apply_next(world, &mut applied, random).await
}

async fn revise(world: &World, relay: usize, version: Version) -> Result<()> {
    world.ledger().files.revise(relay);
    world.configure(relay, version)?;
    if let Some(complaint) = world.relays[relay].reload().await? {
        bail!("relay {relay} refused a good file: {complaint}");
    }
    world.ledger().files.loaded(relay, now_micros());
    Ok(())
}

/// Gives a relay files with a new URL, secret and policies, and a mistake. They must change nothing.
pub(crate) async fn broken(world: &World, relay: usize) -> Result<()> {
    let applied = world.applied.lock().await;
    let (next, never) = (Version(applied.0 + 1), path(relay, usize::MAX));
    for (right, wrong) in MISTAKES {
        world.write_files(relay, next, &never, |file| file.replacen(right, wrong, 1))?;
        let complaint = world.relays[relay].reload().await?;
        let names_it = complaint.as_ref().is_some_and(|it| it.contains("mistake"));
        ensure!(names_it, "relay {relay} met a mistake in {right}, and said {complaint:?}");
        check_settings(world, *applied).await?;
    }
    world.configure(relay, *applied)
}

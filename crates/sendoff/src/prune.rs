//! Running retention now, whether or not a relay runs.

use std::{sync::Arc, time::Duration};

use sendoff_core::{Archive, Retention};
use sendoff_postgres::{Database, Error, Pruned};
use tokio::time::sleep;

use crate::operate::command_engine;

/// How long this process sorts at a time. It cannot sort until idle, which a steady load would
/// prevent.
const SORT_TIME_SLICE: Duration = Duration::from_secs(1);

/// Removes everything that is past retention, and frees its space. It can be dropped midway.
///
/// It first declares `retention`, if there is one, with `archive` as its archive. That shortens no
/// period that has been declared before, which only [`Database::apply_retention`] does. If the archive
/// fails, or is not the stored one, no payload goes and [`Pruned::held_up`] says why.
///
/// ```no_run
/// # async fn example(database: sendoff::Database) -> Result<(), sendoff::postgres::Error> {
/// use std::{sync::Arc, time::Duration};
///
/// let week = sendoff::Retention::new(Some(Duration::from_hours(7 * 24)));
/// let warehouse = sendoff::archive_fn("warehouse", |messages| async move {
///     println!("store {} messages durably, and only then answer", messages.len());
///     Ok::<_, std::io::Error>(())
/// });
/// let pruned = sendoff::prune(&database, Some(&week), Some(Arc::new(warehouse))).await?;
/// println!("freed {} bytes", pruned.bytes);
/// # Ok(()) }
/// ```
pub async fn prune(
    database: &Database,
    retention: Option<&Retention>,
    archive: Option<Arc<dyn Archive>>,
) -> Result<Pruned, Error> {
    match (retention, archive.as_deref()) {
        (Some(policy), archive) => {
            database.declare_retention(&with_archive(policy, archive)).await?
        }
        // An archive with no policy is added to the stored policy, or no payload would reach it.
        (None, Some(archive)) => database.declare_archive(&archive.name()).await?,
        (None, None) => false,
    };
    let pruner =
        archive.into_iter().fold(database.pruner(), |pruner, archive| pruner.archive(archive));
    pruner.prune(|| command_engine(database, [""; 0]).run_until_idle(sleep(SORT_TIME_SLICE))).await
}

/// The policy that names this archive, if there is one.
pub(crate) fn with_archive(policy: &Retention, archive: Option<&dyn Archive>) -> Retention {
    Retention { archive: archive.map(Archive::name).or(policy.archive.clone()), ..policy.clone() }
}

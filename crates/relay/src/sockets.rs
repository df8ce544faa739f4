//! Keeps the concurrency of a relay's lanes within the connections that it may open.
//!
//! Each lane has a fixed part, whether it is busy or not. A connection outlasts its attempt, so
//! lanes that took turns with the same part could still run out.

use std::num::NonZeroU32;

use sendoff_core::store::{ClusterState, QueueSettings};

use crate::reload::Reloadable;

/// How many connections each lane may have.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Sockets {
    /// `None` if every lane can have all that it wants.
    for_each_lane: Option<usize>,
}

impl Sockets {
    /// Divides the connections among `lanes`, which has a queue's name for each of its lanes on
    /// this relay. It logs which queues are held back, if that has changed.
    pub(crate) fn divide(&mut self, loaded: &Reloadable, cluster: &ClusterState, lanes: &[&str]) {
        let wanted = |queue: &str| wanted(loaded, cluster, queue);
        let for_each_lane =
            most_for_each(lanes.iter().map(|it| wanted(it)).collect(), loaded.sockets);
        if std::mem::replace(&mut self.for_each_lane, for_each_lane) == for_each_lane {
            return;
        }
        let Some(most) = for_each_lane else { return };
        let mut held: Vec<_> = lanes.iter().filter(|queue| wanted(queue) > most).collect();
        held.sort_unstable();
        held.dedup();
        let queues = match held[..] {
            [queue] => format!("{queue} is"),
            _ => format!("{} and {} more queues are", held[0], held.len() - 1),
        };
        tracing::warn!(
            "{queues} held to a concurrency of {most} a lane, since the limit on open files leaves \
             {} connections for deliveries and this relay's queues could use {}: raise that limit \
             (ulimit -n, or LimitNOFILE under systemd), or lower their concurrency",
            loaded.sockets,
            lanes.iter().map(|queue| wanted(queue)).sum::<usize>(),
        );
    }

    /// A queue's settings, with its concurrency lowered to what fits.
    pub(crate) fn fit(
        self,
        loaded: &Reloadable,
        cluster: &ClusterState,
        queue: &str,
    ) -> QueueSettings {
        let mut settings = cluster.queues[queue].clone();
        if let Some(most) = self.for_each_lane.filter(|&most| wanted(loaded, cluster, queue) > most)
        {
            let fitting = u32::try_from(most * settings.lanes.len()).ok().and_then(NonZeroU32::new);
            let concurrency = &mut settings.policy.concurrency;
            *concurrency = fitting.unwrap_or(NonZeroU32::MAX).min(*concurrency);
        }
        settings
    }
}

/// How many connections one of a queue's lanes could use.
fn wanted(loaded: &Reloadable, cluster: &ClusterState, queue: &str) -> usize {
    let endpoint = loaded.target(queue).endpoint();
    if !endpoint.is_some_and(|it| it.destination.connects_for_each_attempt()) {
        return 0;
    }
    let QueueSettings { policy, lanes, .. } = &cluster.queues[queue];
    let shared = policy.limit.as_ref().and_then(|name| cluster.limits.get(name)?.concurrency);
    let own = (policy.concurrency.get() as usize).div_ceil(lanes.len().max(1));
    shared.map_or(own, |shared| own.min(shared.get() as usize))
}

/// The most that one lane may have, if lanes that want so many are to fit in `total`. Those that
/// want fewer get all that they want, and each gets at least one. `None` if none must be lowered.
fn most_for_each(mut wanted: Vec<usize>, mut total: usize) -> Option<usize> {
    wanted.sort_unstable();
    for (served, &next) in wanted.iter().enumerate() {
        let even_share = (total / (wanted.len() - served)).max(1);
        if next > even_share {
            return Some(even_share);
        }
        total = total.saturating_sub(next);
    }
    None
}

#[cfg(test)]
mod tests {
    use super::most_for_each;

    #[test]
    fn only_the_largest_are_lowered() {
        assert_eq!(most_for_each(vec![64, 0, 536], 600), None);
        assert_eq!(most_for_each(vec![5000, 0, 64], 600), Some(536));
        assert_eq!(most_for_each(vec![5000, 64, 400], 600), Some(268));
        assert_eq!(most_for_each(vec![64; 700], 600), Some(1));
        assert_eq!(most_for_each(vec![1; 700], 600), None);
    }
}

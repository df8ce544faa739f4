//! Jobs take effect once. An effect is a row that committed with `sendoff.complete`, or a `delivered`
//! that a relay said it had recorded.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail, ensure};

#[derive(Default)]
pub(crate) struct Effects {
    /// The jobs that must leave a row, and have not yet.
    awaited: BTreeSet<usize>,
    done: HashSet<usize>,
}

impl Effects {
    pub(crate) fn expect(&mut self, number: usize) {
        if !self.done.contains(&number) {
            self.awaited.insert(number);
        }
    }

    /// Records a job's effect, which must follow that of `previous`.
    pub(crate) fn record(&mut self, number: usize, previous: Option<usize>) -> Result<()> {
        self.awaited.remove(&number);
        ensure!(self.done.insert(number), "job {number} took effect twice");
        let is_in_order = previous.is_none_or(|previous| self.done.contains(&previous));
        ensure!(is_in_order, "job {number} took effect before its predecessor");
        Ok(())
    }

    pub(super) fn check(&self, is_committed: impl Fn(usize) -> bool) -> Result<()> {
        match self.awaited.iter().find(|&&number| is_committed(number)) {
            Some(number) => bail!("job {number} never took effect"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first violation when three jobs of one key take effect in this order.
    fn verdict(numbers: &[usize]) -> String {
        let mut effects = Effects::default();
        (0..3).for_each(|number| effects.expect(number));
        let recorded = numbers.iter().try_for_each(|&it| effects.record(it, it.checked_sub(1)));
        recorded.and(effects.check(|_| true)).map_or_else(|it| it.to_string(), |()| "".into())
    }

    #[test]
    fn a_repeated_early_or_lost_effect_is_caught() {
        assert_eq!(verdict(&[0, 1, 2]), "");
        assert_eq!(verdict(&[0, 1, 1, 2]), "job 1 took effect twice");
        assert_eq!(verdict(&[0, 2, 1]), "job 2 took effect before its predecessor");
        assert_eq!(verdict(&[0, 1]), "job 2 never took effect");
    }
}

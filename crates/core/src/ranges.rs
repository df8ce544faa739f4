//! Sets of integers, kept as ranges.

use std::{fmt, ops::Range};

/// A set of positions or sequences. It prints as a PostgreSQL `int8multirange`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RangeSet(Vec<Range<i64>>);

impl RangeSet {
    /// Every number from `start` on.
    pub fn starting_at(start: i64) -> Self {
        std::iter::once(start..i64::MAX).collect()
    }

    /// The ranges in order. They are never empty and never touch.
    pub fn ranges(&self) -> &[Range<i64>] {
        &self.0
    }

    /// The numbers in order.
    pub fn iter(&self) -> impl Iterator<Item = i64> {
        self.0.iter().cloned().flatten()
    }

    /// Whether the set holds nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the set holds `number`.
    pub fn contains(&self, number: i64) -> bool {
        self.0.get(self.first_ending_after(number)).is_some_and(|range| range.start <= number)
    }

    /// The parts of the set that lie in `bounds`.
    pub fn within(&self, bounds: Range<i64>) -> impl Iterator<Item = Range<i64>> {
        self.0[self.first_ending_after(bounds.start)..]
            .iter()
            .map(move |range| range.start.max(bounds.start)..range.end.min(bounds.end))
            .take_while(|range| !range.is_empty())
    }

    /// Adds the numbers in `new`.
    pub fn insert(&mut self, new: Range<i64>) {
        if new.is_empty() {
            return;
        }
        let from = self.0.partition_point(|range| range.end < new.start);
        let to = from + self.0[from..].iter().take_while(|range| range.start <= new.end).count();
        if from == to {
            return self.0.insert(from, new);
        }
        self.0[from] = new.start.min(self.0[from].start)..new.end.max(self.0[to - 1].end);
        if to > from + 1 {
            self.0.drain(from + 1..to);
        }
    }

    /// Takes out one number.
    pub fn remove(&mut self, number: i64) {
        let at = self.first_ending_after(number);
        let Some(range) = self.0.get_mut(at).filter(|range| range.start <= number) else { return };
        match (range.start..number, number + 1..range.end) {
            (before, after) if before.is_empty() && after.is_empty() => drop(self.0.remove(at)),
            (empty, rest) | (rest, empty) if empty.is_empty() => *range = rest,
            (before, after) => {
                *range = before;
                self.0.insert(at + 1, after);
            }
        }
    }

    /// Takes out `holes`, which are in order, in one pass over the ranges from the first hole on.
    pub fn subtract(&mut self, holes: &[Range<i64>]) {
        let Some(first) = holes.first() else { return };
        let mut holes = holes.iter().filter(|hole| !hole.is_empty()).peekable();
        for mut range in self.0.split_off(self.first_ending_after(first.start)) {
            while let Some(hole) = holes.peek().filter(|hole| hole.start < range.end) {
                if range.start < hole.start {
                    self.0.push(range.start..hole.start);
                }
                range.start = range.start.max(hole.end);
                if hole.end > range.end {
                    break;
                }
                holes.next();
            }
            if !range.is_empty() {
                self.0.push(range);
            }
        }
    }

    fn first_ending_after(&self, number: i64) -> usize {
        self.0.partition_point(|range| range.end <= number)
    }
}

impl Extend<Range<i64>> for RangeSet {
    fn extend<I: IntoIterator<Item = Range<i64>>>(&mut self, ranges: I) {
        ranges.into_iter().for_each(|range| self.insert(range));
    }
}

impl FromIterator<Range<i64>> for RangeSet {
    fn from_iter<I: IntoIterator<Item = Range<i64>>>(ranges: I) -> Self {
        let mut set = Self::default();
        set.extend(ranges);
        set
    }
}

impl FromIterator<i64> for RangeSet {
    fn from_iter<I: IntoIterator<Item = i64>>(numbers: I) -> Self {
        numbers.into_iter().map(|number| number..number + 1).collect()
    }
}

impl fmt::Display for RangeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("{")?;
        for (index, range) in self.0.iter().enumerate() {
            let comma = if index == 0 { "" } else { "," };
            write!(f, "{comma}[{},{})", range.start, range.end)?;
        }
        f.write_str("}")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn behaves_as_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut set, mut plain) = (RangeSet::default(), BTreeSet::new());
        for _ in 0..20_000 {
            let start = random.i64(0..100);
            let range = start..start + random.i64(0..8);
            match random.u8(0..5) {
                0 => {
                    let holes: RangeSet = (0..9).map(|_| random.i64(0..100)).collect();
                    set.subtract(holes.ranges());
                    plain.retain(|&number| !holes.contains(number));
                }
                1 => {
                    set.subtract(std::slice::from_ref(&range));
                    plain.retain(|number| !range.contains(number));
                }
                2 => {
                    set.remove(start);
                    plain.remove(&start);
                }
                _ => {
                    set.insert(range.clone());
                    plain.extend(range.clone());
                }
            }
            assert!(set.iter().eq(plain.iter().copied()));
            assert!(set.within(range.clone()).flatten().eq(plain.range(range).copied()));
            assert!(set.ranges().windows(2).all(|pair| pair[0].end < pair[1].start));
        }
    }

    #[test]
    fn prints_as_a_multirange() {
        assert_eq!(RangeSet::from_iter([1, 2, 5]).to_string(), "{[1,3),[5,6)}");
    }
}

//! A queue of sequences that needs no memory of its own for the first.
//!
//! Where there are very many flows, most have a single message, and each pointer to follow is a cache miss.

use std::{collections::VecDeque, mem::replace};

use crate::store::Sequence;

#[derive(Debug, Default)]
pub(super) struct HeadList {
    first: Option<Sequence>,
    /// It is empty unless there is a `first`.
    #[expect(clippy::box_collection, reason = "it keeps a flow small")]
    rest: Option<Box<VecDeque<Sequence>>>,
}

impl HeadList {
    pub(super) fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.as_ref().map_or(0, |rest| rest.len())
    }

    pub(super) fn front(&self) -> Option<Sequence> {
        self.first
    }

    pub(super) fn get(&self, index: usize) -> Option<Sequence> {
        if index == 0 { self.first } else { self.rest.as_ref()?.get(index - 1).copied() }
    }

    pub(super) fn push_back(&mut self, sequence: Sequence) {
        match self.first {
            None => self.first = Some(sequence),
            Some(_) => self.rest.get_or_insert_default().push_back(sequence),
        }
    }

    pub(super) fn push_front(&mut self, sequence: Sequence) {
        if let Some(second) = self.first.replace(sequence) {
            self.rest.get_or_insert_default().push_front(second);
        }
    }

    pub(super) fn pop_front(&mut self) -> Option<Sequence> {
        replace(&mut self.first, self.rest.as_mut().and_then(|rest| rest.pop_front()))
    }

    pub(super) fn remove(&mut self, index: usize) -> Option<Sequence> {
        if index == 0 { self.pop_front() } else { self.rest.as_mut()?.remove(index - 1) }
    }

    pub(super) fn retain(&mut self, keep: impl Fn(Sequence) -> bool) {
        self.rest.iter_mut().for_each(|rest| rest.retain(|&sequence| keep(sequence)));
        if self.first.is_some_and(|first| !keep(first)) {
            self.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behaves_as_a_plain_queue() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut list, mut plain) = (HeadList::default(), VecDeque::new());
        for sequence in 0..10_000 {
            let index = random.usize(..4);
            match random.u8(..5) {
                0 => {
                    list.push_back(sequence);
                    plain.push_back(sequence);
                }
                1 => {
                    list.push_front(sequence);
                    plain.push_front(sequence);
                }
                2 => assert_eq!(list.pop_front(), plain.pop_front()),
                3 => assert_eq!(list.remove(index), plain.remove(index)),
                _ => {
                    list.retain(|it| it % 7 > 0);
                    plain.retain(|it| it % 7 > 0);
                }
            }
            assert_eq!((list.len(), list.front()), (plain.len(), plain.front().copied()));
            assert!((0..).map_while(|index| list.get(index)).eq(plain.iter().copied()));
        }
    }
}

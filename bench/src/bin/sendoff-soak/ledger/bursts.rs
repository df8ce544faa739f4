//! Debounced calls, whose payloads are rising numbers.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};

#[derive(Default)]
pub(crate) struct Bursts {
    /// The last committed call that was answered with each id.
    called: HashMap<String, u64>,
    /// The last call with each key.
    lasts: Vec<u64>,
    /// The payload that came with each id.
    sent: HashMap<String, u64>,
}

impl Bursts {
    pub(crate) fn called(&mut self, id: String, call: u64, is_last: bool) {
        self.called.insert(id, call);
        self.lasts.extend(is_last.then_some(call));
    }

    pub(crate) fn arrive(&mut self, id: &str, call: u64) -> Result<()> {
        let first = *self.sent.entry(id.into()).or_insert(call);
        ensure!(first == call, "the burst {id} came with the calls {first} and {call}");
        Ok(())
    }

    /// Checks that no call joined a message that had gone, and that each key's last call was sent.
    pub(super) fn check(&self) -> Result<()> {
        for (id, call) in &self.called {
            let has_it = self.sent.get(id).is_none_or(|sent| sent >= call);
            ensure!(has_it, "the burst {id} was sent without its call {call}");
        }
        let sent: HashSet<_> = self.sent.values().collect();
        for call in &self.lasts {
            ensure!(sent.contains(call), "the call {call} was its key's last, and was never sent");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first violation when calls 1 and 2 were answered with the id `a`, and call 3 with `b`.
    fn verdict(arrivals: &[(&str, u64)]) -> String {
        let mut bursts = Bursts::default();
        for (id, call) in [("a", 1), ("a", 2), ("b", 3)] {
            bursts.called(id.into(), call, call == 3);
        }
        let arrived = arrivals.iter().try_for_each(|&(id, call)| bursts.arrive(id, call));
        arrived.and(bursts.check()).map_or_else(|error| error.to_string(), |()| "".into())
    }

    #[test]
    fn a_lost_call_is_caught_and_a_replaced_message_is_not() {
        assert_eq!([verdict(&[("a", 2), ("a", 2), ("b", 3)]), verdict(&[("b", 3)])], ["", ""]);
        assert_eq!(verdict(&[("a", 1), ("b", 3)]), "the burst a was sent without its call 2");
        assert_eq!(verdict(&[("a", 1), ("a", 2)]), "the burst a came with the calls 1 and 2");
        assert_eq!(verdict(&[("a", 2)]), "the call 3 was its key's last, and was never sent");
    }
}

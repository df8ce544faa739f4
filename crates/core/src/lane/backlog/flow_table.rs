//! Numbers the flows that are in memory, and counts the messages of each.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

use super::window::WindowCounts;
use crate::store::Flow;

/// A flow's place in the table. Another flow gets it once this one is removed.
pub(crate) type FlowId = usize;

/// The place of [`Flow::NONE`], which is never removed.
pub(crate) const NO_TENANT: FlowId = 0;

#[derive(Debug)]
pub(crate) struct FlowTable {
    ids: FxHashMap<Flow, FlowId>,
    loads: Vec<FlowLoad>,
    vacant: Vec<FlowId>,
    /// The flows that have been removed, and are still in `ids`. Each is a cache miss there, and
    /// those overlap if they are taken out together.
    removed: Vec<(Flow, FlowId)>,
    changed: Vec<FlowId>,
    /// The lane has met a message with a tenant.
    pub(crate) has_tenants: bool,
}

/// What one flow has in the window.
#[derive(Debug, Default)]
pub(crate) struct FlowLoad {
    pub(crate) flow: Flow,
    pub(crate) len: usize,
    pub(crate) counts: WindowCounts,
    /// The flow is in an outage, or many of its attempts hang.
    pub(crate) wants_newest: bool,
    pub(crate) changed: bool,
}

impl FlowLoad {
    pub(crate) fn parked(&self) -> usize {
        self.len - self.counts.fresh
    }
}

impl Default for FlowTable {
    fn default() -> Self {
        let (ids, vacant, removed, changed, has_tenants) = Default::default();
        Self { ids, loads: vec![FlowLoad::default()], vacant, removed, changed, has_tenants }
    }
}

impl FlowTable {
    /// How many flows there are.
    pub(crate) fn len(&self) -> usize {
        self.ids.len() - self.removed.len() + 1
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = FlowId> {
        (0..self.loads.len()).filter(|&id| id == NO_TENANT || self.loads[id].flow != Flow::NONE)
    }

    pub(crate) fn find(&self, flow: Flow) -> Option<FlowId> {
        if flow == Flow::NONE {
            return Some(NO_TENANT);
        }
        self.ids.get(&flow).copied().filter(|&id| self.loads[id].flow == flow)
    }

    pub(crate) fn get(&self, flow: Flow) -> Option<&FlowLoad> {
        self.find(flow).map(|id| &self.loads[id])
    }

    pub(crate) fn find_or_add(&mut self, flow: Flow) -> FlowId {
        if flow == Flow::NONE {
            return NO_TENANT;
        }
        self.has_tenants = true;
        self.vacate_removed();
        *self.ids.entry(flow).or_insert_with(|| {
            let id = self.vacant.pop().unwrap_or(self.loads.len());
            self.loads.resize_with(self.loads.len().max(id + 1), FlowLoad::default);
            self.loads[id].flow = flow;
            id
        })
    }

    /// Removes a flow that has no messages, and no change that is yet to be taken.
    pub(crate) fn remove(&mut self, id: FlowId) {
        self.removed.push((std::mem::replace(&mut self.loads[id].flow, Flow::NONE), id));
    }

    fn vacate_removed(&mut self) {
        for (flow, id) in self.removed.drain(..) {
            self.ids.remove(&flow);
            self.vacant.push(id);
        }
    }

    pub(crate) fn set_wants_newest(&mut self, id: FlowId, wants: bool) {
        self.loads[id].wants_newest = wants;
    }

    pub(crate) fn mark_changed(&mut self, id: FlowId) {
        if !std::mem::replace(&mut self.loads[id].changed, true) {
            self.changed.push(id);
        }
    }

    /// Takes the flows that have changed, in the order in which they did.
    pub(crate) fn take_changed(&mut self, into: &mut Vec<FlowId>) {
        std::mem::swap(&mut self.changed, into);
        into.iter().for_each(|&id| self.loads[id].changed = false);
    }

    pub(crate) fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Frees the memory that past flows needed. Returns whether there was any.
    pub(crate) fn shrink(&mut self) -> bool {
        self.vacate_removed();
        let shrinks = self.ids.is_empty() && self.loads.len() > 64;
        if shrinks {
            self.loads.truncate(1);
            self.loads.shrink_to_fit();
            (self.ids, self.vacant, self.removed) = Default::default();
        }
        shrinks
    }
}

impl Index<FlowId> for FlowTable {
    type Output = FlowLoad;

    fn index(&self, id: FlowId) -> &FlowLoad {
        &self.loads[id]
    }
}

/// Marks the flow as changed.
impl IndexMut<FlowId> for FlowTable {
    fn index_mut(&mut self, id: FlowId) -> &mut FlowLoad {
        self.mark_changed(id);
        &mut self.loads[id]
    }
}

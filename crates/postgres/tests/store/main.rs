//! The store on a real server, driven by the core's sorter, hand-made checkpoints and real relays.

mod amend;
mod amend_live;
mod copies;
mod costs;
#[path = "../sql/db.rs"]
mod db;
mod debounce_live;
mod gaps;
mod handlers;
mod lanes;
mod leases;
mod loads;
mod rig;
mod routing;
mod spills;
mod writes;

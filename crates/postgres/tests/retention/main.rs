//! Retention on a real server, with a real relay.

mod archives;
#[path = "../sql/db.rs"]
#[allow(dead_code, reason = "each test binary uses a part of this")]
mod db;
mod history;
mod holds;
mod packed_answers;
mod packing;
mod periods;
mod races;
mod ring;
mod shop;

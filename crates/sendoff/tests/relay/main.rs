//! The embedded relay, as an application uses it.

mod checking;
mod deploying;
mod families;
mod handling;
mod once;
mod operating;
mod replying;
mod runners;
mod running;
mod support;

//! The SQL that producers call, and installing it, on a real server.

mod capture;
mod cron;
mod db;
mod debounce;
mod docs;
mod drivers;
mod idempotency;
mod ids;
mod inbox;
mod inbox_races;
mod install;
mod limits;
mod privileges;
mod rules;
mod schedules;
mod tenant_settings;
mod transactions;

//! A transactional outbox and push dispatcher on PostgreSQL.

pub mod config;

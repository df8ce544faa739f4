//! A transactional outbox and push dispatcher on PostgreSQL.

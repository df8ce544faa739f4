//! Sendoff's schema, store and operations on PostgreSQL.

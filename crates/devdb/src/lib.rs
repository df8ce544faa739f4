//! A private PostgreSQL server for development, tests and benchmarks.

//! ClickHouse tables and settings that would give wrong rows.

//! Memory is bounded in bytes.

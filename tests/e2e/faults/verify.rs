//! `verify` and `--adopt`.

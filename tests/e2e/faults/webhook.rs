//! Receivers that fail, and receivers that must end exact.

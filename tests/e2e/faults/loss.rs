//! Nothing that cannot be read again goes without consent.

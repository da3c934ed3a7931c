//! Reads what users write, YAML and secrets, into typed structs. No error shows a secret.
//!
//! Text becomes a tree of located nodes (`yaml`), which serde reads (`node`).

mod columns;
mod credentials;
mod node;
mod problem;
mod secret;
mod unsupported;
pub mod yaml;

pub use columns::Columns;
pub use credentials::{Credentials, SecretUrl};
pub use node::{Content, Entry, Node, canonical};
pub use problem::{Place, Problem};
pub use secret::{Secret, Secrets};

//! Losses, and which of them the user has accepted.

use std::collections::BTreeSet;

use crate::model::{Error, Result, digest};

const ID_LENGTH: usize = 8;

/// Something that a step would remove or skip, and that cannot be read again.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Loss {
    /// The same for as long as the cause is, and different for any other cause.
    pub id: String,
    pub message: String,
    /// A way to go on that loses nothing.
    pub remedy: String,
}

impl Loss {
    /// `cause` must leave out whatever moves with time, such as how far pruning has come.
    pub fn new<S: AsRef<[u8]>>(
        cause: impl IntoIterator<Item = S>,
        message: String,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            id: digest(cause, ID_LENGTH),
            message,
            remedy: remedy.into(),
        }
    }

    pub fn to_error(&self) -> Error {
        let Self { id, remedy, .. } = self;
        Error::definite(&self.message).remedy(format!(
            "{remedy}; or, to go on without it, run once with --accept-loss={id}"
        ))
    }
}

/// The ids of the losses that may happen.
#[derive(Debug, Clone, Default)]
pub struct Consent(pub BTreeSet<String>);

impl Consent {
    pub fn refusals(&self, losses: &[Loss]) -> Vec<Error> {
        let refused = losses.iter().filter(|loss| !self.0.contains(&loss.id));
        refused.map(Loss::to_error).collect()
    }

    pub fn check(&self, losses: &[Loss]) -> Result<()> {
        Error::all(self.refusals(losses))
    }
}

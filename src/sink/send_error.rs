use crate::model::Error;

/// Why a peer has not taken a batch.
pub enum SendError {
    /// A smaller one may do.
    TooLarge(Error),
    Other(Error),
}

impl From<Error> for SendError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

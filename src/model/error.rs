use std::fmt;
use std::time::Duration;

use super::printable;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the runtime does about an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// May pass by itself: retried for ever, with backoff.
    Transient,
    /// Needs a person: stops the pipeline with exit status 1.
    Definite,
    /// A wrong call or an invalid file: exit status 2.
    Invalid,
}

/// Whose fault an error is, once that has been said.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Unknown,
    Source,
    Sink,
}

/// A cause with its place, and what to do about it. Never holds a secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    pub origin: Origin,
    pub message: String,
    pub remedy: Option<String>,
    /// How long the peer asked to be left alone.
    pub retry_after: Option<Duration>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            origin: Origin::Unknown,
            message: message.into(),
            remedy: None,
            retry_after: None,
        }
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient, message)
    }

    pub fn definite(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Definite, message)
    }

    /// A definite error whose cause and remedy may quote any text.
    pub fn refusal(cause: impl AsRef<str>, remedy: impl AsRef<str>) -> Self {
        Self::definite(printable(cause.as_ref())).remedy(printable(remedy.as_ref()))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    #[must_use]
    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }

    /// Puts the place in front of the message.
    #[must_use]
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    /// Names the sink, unless the error already names one or is the source's.
    #[must_use]
    pub fn in_sink(self, name: &str) -> Self {
        match self.origin {
            Origin::Unknown => Self {
                origin: Origin::Sink,
                ..self.at(format_args!("sink `{}`", printable(name)))
            },
            Origin::Source | Origin::Sink => self,
        }
    }

    #[must_use]
    pub fn in_source(self) -> Self {
        Self {
            origin: Origin::Source,
            ..self
        }
    }

    /// Fails with all of these problems as one error, of the first one's kind.
    pub fn all(mut problems: Vec<Self>) -> Result<()> {
        let Some(mut last) = problems.pop() else {
            return Ok(());
        };
        last.kind = problems.first().map_or(last.kind, |first| first.kind);
        let earlier: String = problems
            .iter()
            .map(|problem| format!("{problem}\nerror: "))
            .collect();
        last.message.insert_str(0, &earlier);
        Err(last)
    }

    pub fn is_transient(&self) -> bool {
        self.kind == ErrorKind::Transient
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        match &self.remedy {
            Some(remedy) => write!(f, "\n  help: {remedy}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

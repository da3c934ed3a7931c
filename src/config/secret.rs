use std::env::VarError;
use std::fmt;
use std::io::{self, Read};
use std::path::PathBuf;

use crate::model::{Error, Result, printable};

const MAX_BYTES: u64 = 1 << 20;

/// A value that must not reach any output.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn is_json(&self) -> bool {
        self.0.starts_with('{')
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Finds a secret in the environment, else in a folder.
#[derive(Debug, Clone, Default)]
pub struct Secrets {
    pub folder: Option<PathBuf>,
}

impl Secrets {
    pub fn get(&self, name: &str) -> Result<Secret> {
        if !is_name(name) {
            // It may be the value, pasted in place of its name.
            return Err(Error::invalid("a secret's name is not valid")
                .remedy("use letters, digits, `_`, `-` and `.`"));
        }
        let faulty = |fault: &str| Error::definite(format!("the secret `{name}` {fault}"));
        let value = match std::env::var(name) {
            Ok(value) => Some(value),
            Err(VarError::NotUnicode(_)) => return Err(faulty("is not UTF-8 text")),
            Err(VarError::NotPresent) => self.read_file(name)?,
        };
        let value = value
            .as_deref()
            .map(|value| value.trim_start_matches('\u{feff}').trim());
        let fault = match value {
            None => "is not set",
            Some("") => "is empty",
            Some(value) => return Ok(Secret::new(value)),
        };
        Err(faulty(fault).remedy(format!(
            "set the environment variable {name}, or put a file of that name in --secrets-dir"
        )))
    }

    fn read_file(&self, name: &str) -> Result<Option<String>> {
        let Some(path) = self.folder.as_ref().map(|folder| folder.join(name)) else {
            return Ok(None);
        };
        let mut value = String::new();
        let read = std::fs::File::open(&path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut value));
        let cause = match read {
            Ok(length) if length as u64 <= MAX_BYTES => return Ok(Some(value)),
            Ok(_) => format!("it is larger than {} MiB", MAX_BYTES >> 20),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => error.to_string(),
        };
        let path = printable(&path.display().to_string());
        Err(
            Error::definite(format!("cannot read the secret file {path}: {cause}"))
                .remedy("make it a UTF-8 text file that graphtap's user may read"),
        )
    }
}

/// Such a name cannot lead out of the folder.
pub(super) fn is_name(name: &str) -> bool {
    name.chars()
        .all(|c| c.is_alphanumeric() || "_-.".contains(c))
        && name.chars().any(|c| c != '.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_only_from_the_folder() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("secrets");
        std::fs::create_dir_all(folder.join("A_FOLDER")).unwrap();
        std::fs::write(root.path().join("OUTSIDE"), "no").unwrap();
        std::fs::write(folder.join("A_SAVED_SECRET"), "\u{feff}value\r\n").unwrap();
        std::fs::write(folder.join("A_BLANK_SECRET"), "\n").unwrap();
        let secrets = Secrets {
            folder: Some(folder),
        };
        let fault = |name: &str| secrets.get(name).unwrap_err().message;

        assert_eq!(secrets.get("A_SAVED_SECRET").unwrap().expose(), "value");
        assert!(fault("A_BLANK_SECRET").contains("is empty"));
        assert!(fault("A_MISSING_SECRET").contains("is not set"));
        assert!(fault("A_FOLDER").contains("cannot read the secret file"));
        for name in [
            "../OUTSIDE",
            root.path().join("OUTSIDE").to_str().unwrap(),
            "..",
            "",
        ] {
            assert_eq!(fault(name), "a secret's name is not valid");
        }
    }
}

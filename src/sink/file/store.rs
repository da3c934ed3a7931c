//! Where files go. A file is written aside, and appears under its name whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::NamedTempFile;

use super::bucket::Bucket;
use crate::config::Secret;
use crate::model::{Error, Result, printable};

/// Paths are the sink's `path`, or longer.
pub enum Store {
    Folder { staging: PathBuf },
    Bucket(Arc<Bucket>),
}

/// A file that is not yet published. Dropping it removes it.
pub enum Draft {
    Named(NamedTempFile),
    Anonymous(File),
}

impl Draft {
    pub fn file(&self) -> &File {
        match self {
            Self::Named(named) => named.as_file(),
            Self::Anonymous(file) => file,
        }
    }
}

impl Store {
    /// `staging` is a path that only this writer uses. A bucket is shared with the `others`.
    pub fn new<'a>(
        staging: &str,
        secret: Option<&Secret>,
        mut others: impl Iterator<Item = &'a Self>,
    ) -> Result<Self> {
        let shared = |other: &Self| match other {
            Self::Bucket(bucket) if bucket.holds(staging) => Some(bucket.clone()),
            _ => None,
        };
        match staging.split_once("://") {
            None | Some(("file", _)) => Ok(Self::Folder {
                staging: local(staging),
            }),
            Some(_) => others
                .find_map(shared)
                .map_or_else(|| Bucket::new(staging, secret).map(Arc::new), Ok)
                .map(Self::Bucket),
        }
    }

    /// Fails if files could not be written under `path`. Changes nothing.
    pub async fn check(&self, path: &str) -> Result<()> {
        if let Self::Bucket(bucket) = self {
            return bucket.check(path).await;
        }
        on_disk(path, |path| {
            let path = std::path::absolute(path)?;
            let nearest = path.ancestors().find(|folder| folder.exists());
            tempfile::tempfile_in(nearest.unwrap_or(&path)).map(drop)
        })
        .await
    }

    /// Removes the drafts that a crash left.
    pub async fn clear_drafts(&self) -> Result<()> {
        match self {
            Self::Folder { staging } => {
                on_disk(&staging.to_string_lossy(), |path| {
                    found(fs::remove_dir_all(path)).map(drop)
                })
                .await
            }
            Self::Bucket(_) => Ok(()),
        }
    }

    pub fn draft(&self) -> Result<Draft> {
        let Self::Folder { staging } = self else {
            let draft = tempfile::tempfile().map(Draft::Anonymous);
            return draft.map_err(|error| failed_at(&std::env::temp_dir(), error));
        };
        // Like any other file, it is for whomever the umask admits.
        let permissions = Permissions::from_mode(0o666);
        make_folder(staging)
            .and_then(|()| {
                tempfile::Builder::new()
                    .permissions(permissions)
                    .tempfile_in(staging)
            })
            .map(Draft::Named)
            .map_err(|error| failed_at(staging, error))
    }

    pub async fn publish(&self, path: &str, draft: Draft) -> Result<()> {
        match (self, draft) {
            (Self::Bucket(bucket), Draft::Anonymous(file)) => bucket.upload(path, file).await,
            (_, Draft::Named(named)) => {
                on_disk(path, |path| {
                    let folder = parent(&path);
                    named.as_file().sync_all()?;
                    make_folder(folder)?;
                    named.persist(&path)?;
                    File::open(folder)?.sync_all()
                })
                .await
            }
            _ => Err(Error::definite("a draft of another store")),
        }
    }

    pub async fn put(&self, path: &str, text: &str) -> Result<()> {
        let draft = self.draft()?;
        draft
            .file()
            .write_all(text.as_bytes())
            .map_err(|error| failed_at(Path::new(path), error))?;
        self.publish(path, draft).await
    }

    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Folder { .. } => on_disk(path, |path| found(fs::read(path))).await,
            Self::Bucket(bucket) => bucket.get(path).await,
        }
    }
}

fn local(path: &str) -> PathBuf {
    path.strip_prefix("file://").unwrap_or(path).into()
}

fn parent(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| *parent != Path::new(""))
        .unwrap_or(Path::new("."))
}

/// `create_dir_all`, but durable.
fn make_folder(folder: &Path) -> io::Result<()> {
    let missing = folder
        .ancestors()
        .take_while(|level| *level != Path::new("") && !level.exists());
    let missing = Vec::from_iter(missing);
    fs::create_dir_all(folder)?;
    missing
        .into_iter()
        .try_for_each(|made| File::open(parent(made))?.sync_all())
}

fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

async fn on_disk<T: Send + 'static>(
    path: &str,
    work: impl FnOnce(PathBuf) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let owned = local(path);
    let done = tokio::task::spawn_blocking(|| work(owned)).await;
    done.unwrap_or_else(|error| Err(error.into()))
        .map_err(|error| failed_at(Path::new(path), error))
}

fn failed_at(path: &Path, error: io::Error) -> Error {
    io_error(error).at(printable(&path.to_string_lossy()))
}

pub fn io_error(error: io::Error) -> Error {
    let message = printable(&error.to_string());
    match error.kind() {
        ErrorKind::PermissionDenied
        | ErrorKind::ReadOnlyFilesystem
        | ErrorKind::NotADirectory
        | ErrorKind::IsADirectory
        | ErrorKind::AlreadyExists
        | ErrorKind::InvalidFilename
        | ErrorKind::InvalidInput
        | ErrorKind::CrossesDevices => Error::definite(message)
            .remedy("set `path` to a folder that graphtap's user may write to"),
        _ => Error::transient(message),
    }
}

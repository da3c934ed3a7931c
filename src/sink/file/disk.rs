//! A local folder. A file is written aside, and appears under its name whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use crate::model::{Error, Result, printable};

/// Fails if files could not be written under `path`. Changes nothing.
pub async fn check(path: &str) -> Result<()> {
    blocking(path, |path| {
        let path = std::path::absolute(path)?;
        let nearest = path.ancestors().find(|folder| folder.exists());
        tempfile::tempfile_in(nearest.unwrap_or(&path)).map(drop)
    })
    .await
}

pub async fn get(path: &str) -> Result<Option<Vec<u8>>> {
    blocking(path, |path| found(fs::read(path))).await
}

/// Adds each file's path from `folder` on, and its size. Enters only the folders that are `wanted`.
pub async fn list<T>(folder: &str, wanted: fn(&str) -> bool, mut files: T) -> Result<T>
where
    T: Extend<(String, u64)> + Send + 'static,
{
    blocking(folder, move |folder| {
        let mut unread = vec![String::new()];
        while let Some(prefix) = unread.pop() {
            for entry in found(fs::read_dir(folder.join(&prefix)))?
                .into_iter()
                .flatten()
            {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                match found(fs::metadata(entry.path()))? {
                    Some(file) if file.is_file() => {
                        files.extend([(prefix.clone() + &name, file.len())])
                    }
                    Some(file) if file.is_dir() && wanted(&name) => {
                        unread.push(format!("{prefix}{name}/"))
                    }
                    _ => {}
                }
            }
        }
        Ok(files)
    })
    .await
}

pub async fn remove_folder(path: &str) -> Result<()> {
    blocking(path, |path| found(fs::remove_dir_all(path)).map(drop)).await
}

/// A new file in `folder`, which is removed unless it is published.
pub fn draft(folder: &str) -> Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    // Like any other file, it is for whomever the umask admits.
    builder.permissions(Permissions::from_mode(0o666));
    make_folder(folder.as_ref())
        .and_then(|()| builder.tempfile_in(folder))
        .map_err(|error| io_error(error).at(printable(folder)))
}

pub async fn publish(path: &str, file: File, draft: TempPath) -> Result<()> {
    blocking(path, move |path| {
        file.sync_all()?;
        make_folder(parent(&path))?;
        draft.persist(&path)?;
        File::open(parent(&path))?.sync_all()
    })
    .await
}

fn parent(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}

/// `create_dir_all`, but durable.
fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.exists() || folder == parent(folder) {
        return Ok(());
    }
    make_folder(parent(folder))?;
    fs::create_dir_all(folder)?;
    File::open(parent(folder))?.sync_all()
}

fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

async fn blocking<T: Send + 'static>(
    path: &str,
    work: impl FnOnce(PathBuf) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let owned = PathBuf::from(path);
    let done = tokio::task::spawn_blocking(|| work(owned)).await;
    done.unwrap_or_else(|error| Err(error.into()))
        .map_err(|error| io_error(error).at(printable(path)))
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

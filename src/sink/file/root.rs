//! One sink's `path`, on disk or on S3. Every path here is that one, or longer.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use tempfile::TempPath;

use super::disk::{self, io_error};
use super::s3::Bucket;
use crate::model::{Error, Result, digest, printable};
use crate::sink::ENTITY_PLACEHOLDER;
use crate::sink::protocol::events::Fence;

/// For graphtap's own files. Readers of Hive's layout skip a folder that starts with `_`.
pub const OWN_FOLDER: &str = "_graphtap";

pub struct Root {
    pub bucket: Option<Arc<Bucket>>,
    /// Names this pipeline and `path` among the others that write here.
    pub writer: String,
    /// As much of `path` as is the same for every entity.
    folder: String,
    fence: Arc<Fence>,
}

/// A file that is not yet published. Dropping it removes it.
pub struct Draft {
    pub file: File,
    /// One for S3 has no name, so that a crash leaves nothing in `TMPDIR`.
    name: Option<TempPath>,
}

pub fn join(folder: &str, name: &str) -> String {
    format!("{}/{name}", folder.trim_end_matches('/'))
}

pub fn own_file(folder: &str, name: &str) -> String {
    join(folder, &format!("{OWN_FOLDER}/{name}"))
}

impl Root {
    pub fn new(
        pipeline: &str,
        path: &str,
        bucket: Option<Arc<Bucket>>,
        fence: &Arc<Fence>,
    ) -> Self {
        let folder = match path.split_once(ENTITY_PLACEHOLDER) {
            Some((fixed, _)) => fixed.rsplit_once('/').map_or(".", |(folder, _)| folder),
            None => path,
        };
        Self {
            bucket,
            writer: digest([pipeline, path], 12),
            folder: folder.into(),
            fence: fence.clone(),
        }
    }

    pub fn checkpoint_path(&self) -> String {
        own_file(&self.folder, &format!("{}.checkpoint", self.writer))
    }

    fn drafts(&self) -> String {
        own_file(&self.folder, &format!("{}.drafts", self.writer))
    }

    /// Fails if files could not be written under `path`. Changes nothing.
    pub async fn check(&self, path: &str) -> Result<()> {
        match &self.bucket {
            Some(bucket) => bucket.check(path).await,
            None => disk::check(path).await,
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match &self.bucket {
            Some(bucket) => bucket.get(path).await,
            None => disk::get(path).await,
        }
    }

    /// Adds the files that graphtap may have written: each one's path from `folder` on, and its size.
    pub async fn list<T>(&self, folder: &str, files: T) -> Result<T>
    where
        T: Extend<(String, u64)> + Send + 'static,
    {
        let wanted = |name: &str| name == OWN_FOLDER || name.contains('=');
        match &self.bucket {
            Some(bucket) => bucket.list(folder, files).await,
            None => disk::list(folder, wanted, files).await,
        }
    }

    /// Removes what an earlier writer left, so that one which still runs cannot publish it.
    pub async fn clear_drafts(&self) -> Result<()> {
        match &self.bucket {
            Some(_) => Ok(()),
            None => disk::remove_folder(&self.drafts()).await,
        }
    }

    pub fn draft(&self) -> Result<Draft> {
        if self.bucket.is_some() {
            let file = tempfile::tempfile().map_err(|error| io_error(error).at("TMPDIR"))?;
            return Ok(Draft { file, name: None });
        }
        let (file, name) = disk::draft(&self.drafts())?.into_parts();
        Ok(Draft {
            file,
            name: Some(name),
        })
    }

    pub async fn publish(&self, path: &str, draft: Draft) -> Result<()> {
        self.fence.check()?;
        match (draft.name, &self.bucket) {
            (Some(name), _) => disk::publish(path, draft.file, name).await,
            (None, Some(bucket)) => bucket.upload(path, draft.file).await,
            (None, None) => Err(Error::definite("a draft for S3 has no bucket")),
        }
    }

    pub async fn put(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let mut draft = self.draft()?;
        let written = draft.file.write_all(content.as_ref());
        written.map_err(|error| io_error(error).at(printable(path)))?;
        self.publish(path, draft).await
    }
}

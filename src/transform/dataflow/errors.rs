//! The errors that rows have raised, counted like rows: one goes again when its row does.

use super::counted;
use super::encoding::digest;
use crate::model::{Error, Result};
use crate::state::{Store, Table};

/// By digest, each one's count and text. The empty key has the count of all.
pub const ERRORS: Table = Table::FIRST;

pub fn add(store: &mut Store, error: &Error, weight: i64) -> Result<()> {
    let text = format!(
        "{}\0{}",
        error.message,
        error.remedy.as_deref().unwrap_or_default()
    );
    for (key, text) in [(&digest(text.as_bytes())[..], &*text), (&[], "")] {
        counted::add(store, &ERRORS.key(&[key]), text.as_bytes(), weight)?;
    }
    Ok(())
}

/// Fails with one of those that are left.
pub fn check(store: &mut Store) -> Result<()> {
    let total = ERRORS.key(&[]);
    if store.get(&total)?.is_none() {
        return Ok(());
    }
    let Some((_, value)) = store.scan(&total, Some(&total), 1)?.pop() else {
        return Ok(());
    };
    let text = String::from_utf8_lossy(&value[size_of::<i64>()..]);
    let (message, remedy) = text.split_once('\0').unwrap_or_default();
    Err(Error {
        remedy: (!remedy.is_empty()).then(|| remedy.into()),
        ..Error::definite(message)
    })
}

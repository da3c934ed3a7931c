//! The steps of a load, each of which records in the feed's registration how far it has come.

use std::sync::Arc;

use super::description::Dialect;
use super::registration::{LoadPath, Registration, RunningLoad};
use super::setup::{alter, problems, register};
use super::store::{Alteration, Store};
use super::target::{RowSet, Target, place};
use crate::checkpoint::{Checkpoint, FeedRecord, StreamRecord};
use crate::model::{Column, Error, FeedId, Result, Scalar, Type, digest};
use crate::sink::{Feed, Load, LoadedFeed};

fn name(feed: &Feed, load: &Load) -> String {
    let columns = feed.shape.columns.iter();
    let columns = digest(columns.map(|c| format!("{} {}", c.name, c.ty)), 16);
    format!("{} {columns}", load.epoch)
}

async fn record<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    change: impl FnOnce(&mut Registration),
) -> Result<()> {
    let mut own = target.registered()?.clone();
    change(&mut own);
    register(store, target, own).await
}

/// The targets are those of one of the [`runs`](super::setup::runs).
pub async fn begin<S: Store>(
    store: &mut S,
    targets: &mut [Target<S::Details>],
    load: &Load,
) -> Result<()> {
    for target in targets.iter() {
        discard(store, &target.feed.id, target.registration()).await?;
    }
    let (mut new, mut staged): (Vec<_>, Vec<_>) = targets
        .iter_mut()
        .partition(|target| may_load_directly(target));
    let mut filled = Vec::new();
    if !new.is_empty() {
        filled = store
            .have_any_rows(&Vec::from_iter(new.iter().map(|target| &**target)))
            .await?;
    }
    for (target, has_rows) in new.drain(..).zip(filled) {
        let path = if has_rows {
            staged.push(target);
            continue;
        } else if !S::Details::LOADS_WITHOUT_KEY {
            LoadPath::InPlace
        } else if target.key().is_some() {
            LoadPath::Upserted
        } else {
            alter(store, target, Alteration::DropKey).await?;
            LoadPath::AppendedWithoutKey
        };
        record_start(store, target, load, path, None).await?;
    }
    if !staged.is_empty() {
        let feeds = Vec::from_iter(staged.iter().map(|target| &*target.feed));
        let files = store.open_staging(&feeds, true).await?;
        for (target, file) in staged.into_iter().zip(files) {
            record_start(store, target, load, LoadPath::Staged, file).await?;
        }
    }
    Ok(())
}

async fn record_start<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    load: &Load,
    path: LoadPath,
    staging: Option<u64>,
) -> Result<()> {
    let name = name(&target.feed, load);
    let running = RunningLoad {
        name,
        path,
        staging,
    };
    record(store, target, |own| own.load = Some(running)).await
}

/// It takes `vid` to tell which of a repeated key's rows is the newest.
fn may_load_directly<D: Dialect>(target: &Target<D>) -> bool {
    let (table, columns) = (&target.table, &target.feed.shape.columns);
    let natural = target.stored().filter(|(_, c, s)| s.ty == D::natural(c.ty));
    matches!(&table.registrations[..], [own] if own.created_table && !own.loaded)
        && !target.feed.shared
        && table.plain
        && columns.contains(&Column::new("vid", Type::of(Scalar::Int8)))
        && natural.count() == columns.len()
        && target.overrides.is_empty()
}

/// Whether what the load has written so far is still there, and may be added to.
pub async fn resumes<S: Store>(
    store: &mut S,
    targets: &[Arc<Target<S::Details>>],
    load: &Load,
) -> Result<bool> {
    let (mut staged, mut known_files) = (Vec::new(), Vec::new());
    for target in targets {
        let running = target.registered()?.load.as_ref();
        let Some(running) = running.filter(|running| running.name == name(&target.feed, load))
        else {
            return Ok(false);
        };
        let resumes = match running.path {
            LoadPath::Staged => {
                staged.push(&*target.feed);
                known_files.push(running.staging);
                true
            }
            LoadPath::Upserted => target.key().is_some() && may_load_directly(target),
            LoadPath::AppendedWithoutKey => target.table.keys.is_empty() && target.table.plain,
            LoadPath::InPlace | LoadPath::Merged => true,
        };
        if !resumes {
            return Ok(false);
        }
    }
    if staged.is_empty() {
        return Ok(true);
    }
    let mut files = store
        .open_staging(&staged, false)
        .await?
        .into_iter()
        .zip(known_files);
    Ok(files.all(|(file, known)| file.is_some() && known.is_none_or(|known| Some(known) == file)))
}

/// Whether the target goes on being served while a table that it has a foreign key with stands
/// still, waiting for `loading`.
pub fn is_tied_to<D: Dialect>(
    target: &Target<D>,
    loading: &StreamRecord,
    checkpoint: &Checkpoint,
) -> bool {
    let (id, own) = (&target.feed.id, target.registration());
    let waits = |feed: &FeedRecord| {
        target.table.linked.contains(&feed.target) && checkpoint.served(&feed.id).is_none()
    };
    let goes_on = |(stream, record): (&StreamRecord, &FeedRecord)| {
        stream.key == loading.key && own.is_some_and(|own| own.incarnation == record.incarnation)
    };
    loading.feeds.iter().any(waits)
        && loading.feeds.iter().all(|feed| feed.id != *id)
        && checkpoint.served(id).is_some_and(goes_on)
}

/// Removes whatever an unfinished load has written.
pub async fn discard<S: Store>(
    store: &mut S,
    feed: &FeedId,
    registration: Option<&Registration>,
) -> Result<()> {
    store.drop_staging(feed).await?;
    let direct = |own: &&Registration| {
        own.load
            .as_ref()
            .is_some_and(|l| !matches!(l.path, LoadPath::Staged | LoadPath::Merged))
    };
    match registration.filter(direct) {
        Some(own) => store.delete(&own.table, RowSet::WrittenBy(feed)).await,
        None => Ok(()),
    }
}

/// From [`LoadPath::Upserted`] to [`LoadPath::AppendedWithoutKey`].
pub async fn drop_key<S: Store>(store: &mut S, target: &mut Target<S::Details>) -> Result<()> {
    if !may_load_directly(target) {
        return Err(Error::transient("something now relies on its key").at(place(&target.feed)));
    }
    alter(store, target, Alteration::DropKey).await?;
    take_path(store, target, LoadPath::AppendedWithoutKey).await
}

pub async fn take_path<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    path: LoadPath,
) -> Result<()> {
    let change = |own: &mut Registration| own.load.iter_mut().for_each(|load| load.path = path);
    record(store, target, change).await
}

/// Builds the key, which the replay needs.
pub async fn end_copy<S: Store>(store: &mut S, target: &mut Target<S::Details>) -> Result<()> {
    let Some(running) = &target.registered()?.load else {
        return Ok(());
    };
    match running.path {
        LoadPath::Staged => store.key_staging(&target.feed).await,
        LoadPath::AppendedWithoutKey => {
            let key = target.wanted_key();
            alter(store, target, Alteration::Key(&key)).await?;
            take_path(store, target, LoadPath::InPlace).await
        }
        LoadPath::Upserted => take_path(store, target, LoadPath::InPlace).await,
        LoadPath::InPlace | LoadPath::Merged => Ok(()),
    }
}

/// Replaces the feed's rows with those of its staging table, if it has one.
pub async fn merge<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    loaded: &LoadedFeed,
) -> Result<()> {
    if target.load_path() != Some(LoadPath::Staged) {
        return Ok(());
    }
    Error::all(problems(store, target).await?)?;
    let new_key = target.needs_key().then(|| target.wanted_key());
    if new_key.is_some() {
        store.clear(target, loaded.keep).await?;
    }
    if target.needs_columns() {
        alter(store, target, Alteration::Columns).await?;
    }
    if let Some(key) = &new_key {
        alter(store, target, Alteration::Key(key)).await?;
    }
    store.merge(target, loaded.keep, &loaded.dropped).await
}

pub async fn finish<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    loaded: &LoadedFeed,
) -> Result<()> {
    merge(store, target, loaded).await?;
    let done = |own: &mut Registration| (own.loaded, own.adopting, own.load) = (true, false, None);
    record(store, target, done).await
}

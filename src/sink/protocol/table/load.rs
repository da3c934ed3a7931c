//! The steps of a load, each of which records in the feed's registration how far it has come.

use super::description::Dialect;
use super::registration::{LoadPath, Registration, RunningLoad};
use super::setup::{alter, problems, register};
use super::store::{Alteration, Store};
use super::target::{RowSet, Target, place};
use crate::checkpoint::{Checkpoint, FeedRecord, StreamRecord};
use crate::model::{Column, Error, FeedId, Result, Scalar, Type, digest};
use crate::sink::{Feed, Keep, Load};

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

pub async fn begin<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    load: &Load,
) -> Result<()> {
    discard(store, &target.feed.id, target.registration()).await?;
    let direct = may_load_directly(target) && !store.has_rows(target, RowSet::All).await?;
    let (path, staging) = if direct && !S::Details::LOADS_WITHOUT_KEY {
        (LoadPath::InPlace, None)
    } else if direct && target.key().is_some() {
        (LoadPath::Upserted, None)
    } else if direct {
        alter(store, target, Alteration::DropKey).await?;
        (LoadPath::AppendedWithoutKey, None)
    } else {
        let file = store.open_staging(&target.feed, true).await?;
        (LoadPath::Staged, file)
    };
    let running = RunningLoad {
        name: name(&target.feed, load),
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
    target: &Target<S::Details>,
    load: &Load,
) -> Result<bool> {
    let running = target.registered()?.load.as_ref();
    let Some(running) = running.filter(|running| running.name == name(&target.feed, load)) else {
        return Ok(false);
    };
    Ok(match running.path {
        LoadPath::Staged => {
            let file = store.open_staging(&target.feed, false).await?;
            file.is_some() && running.staging.is_none_or(|known| Some(known) == file)
        }
        LoadPath::Upserted => target.key().is_some() && may_load_directly(target),
        LoadPath::AppendedWithoutKey => target.table.keys.is_empty() && target.table.plain,
        LoadPath::InPlace => true,
    })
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
            .is_some_and(|l| l.path != LoadPath::Staged)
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

async fn take_path<S: Store>(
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
        LoadPath::InPlace => Ok(()),
    }
}

pub async fn finish<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    keep: Keep,
    dropped: &[String],
) -> Result<()> {
    let path = target.registered()?.load.as_ref().map(|load| load.path);
    if path == Some(LoadPath::Staged) {
        Error::all(problems(store, target).await?)?;
        let new_key = (target.key().is_none() && !target.shared()).then(|| target.wanted_key());
        if new_key.is_some() {
            store.clear(target, keep).await?;
        }
        if target.missing().next().is_some() || target.mistyped().next().is_some() {
            alter(store, target, Alteration::Columns).await?;
        }
        if let Some(key) = &new_key {
            alter(store, target, Alteration::Key(key)).await?;
        }
        store.merge(target, keep, dropped).await?;
    }
    let done = |own: &mut Registration| (own.loaded, own.adopting, own.load) = (true, false, None);
    record(store, target, done).await
}

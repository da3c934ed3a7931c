//! Examines a feed's table, creates it, and finds out what has happened to it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::slice::from_ref;
use std::sync::Arc;

use super::description::Dialect;
use super::misfits;
use super::registration::{Registration, new_incarnation, revised};
use super::store::{Alteration, Store};
use super::target::{RowSet, Target, place};
use crate::checkpoint::Incarnation;
use crate::model::{Error, Result, printable};
use crate::sink::{Context, Feed};

/// Cuts feeds into the runs that are set up together. No table is twice in one, since what is done for
/// one feed outdates the description that the next has.
pub fn runs<S: Store>(mut feeds: &[Arc<Feed>]) -> Vec<&[Arc<Feed>]> {
    let mut runs = Vec::new();
    while !feeds.is_empty() {
        let mut targets = HashSet::new();
        let run = feeds.iter().take(S::FEEDS_AT_ONCE);
        let (run, rest) =
            feeds.split_at(run.take_while(|feed| targets.insert(&feed.target)).count());
        runs.push(run);
        feeds = rest;
    }
    runs
}

async fn find_all<S: Store>(
    store: &mut S,
    pipeline: &str,
    feeds: &[Arc<Feed>],
) -> Result<Vec<Result<Option<Target<S::Details>>>>> {
    let tables = store
        .describe_all(&Vec::from_iter(feeds.iter().map(|feed| &**feed)))
        .await?;
    let mut found = Vec::new();
    for (feed, table) in feeds.iter().zip(tables) {
        found.push(store.overrides(feed).await.and_then(|overrides| {
            Ok(table?.map(|table| Target {
                feed: feed.clone(),
                pipeline: pipeline.into(),
                overrides,
                table,
            }))
        }));
    }
    Ok(found)
}

pub async fn find<S: Store>(
    store: &mut S,
    pipeline: &str,
    feed: &Arc<Feed>,
) -> Result<Option<Target<S::Details>>> {
    find_all(store, pipeline, from_ref(feed))
        .await?
        .pop()
        .unwrap_or(Ok(None))
}

fn watch<S: Store>(
    store: &mut S,
    feed: &Feed,
    found: Option<Target<S::Details>>,
) -> Result<Target<S::Details>> {
    let target = found.ok_or_else(|| Error::transient("it has been dropped").at(place(feed)))?;
    store.watch(&target.table)?;
    Ok(target)
}

/// The target of a feed that has been prepared.
pub async fn open<S: Store>(
    store: &mut S,
    pipeline: &str,
    feed: &Arc<Feed>,
) -> Result<Target<S::Details>> {
    let found = find(store, pipeline, feed).await?;
    watch(store, feed, found)
}

/// In an order that every pipeline shares, so that none waits for one that waits for it.
async fn lock_and_find<S: Store>(
    store: &mut S,
    pipeline: &str,
    run: &[Arc<Feed>],
) -> Result<Vec<Option<Target<S::Details>>>> {
    for feed in BTreeMap::from_iter(run.iter().map(|feed| (&feed.target, feed))).values() {
        store.lock(feed).await?;
    }
    find_all(store, pipeline, run).await?.into_iter().collect()
}

/// The targets of one of the [`runs`], which no other pipeline may alter until the next commit.
pub async fn lock<S: Store>(
    store: &mut S,
    pipeline: &str,
    run: &[Arc<Feed>],
) -> Result<Vec<Target<S::Details>>> {
    let found = lock_and_find(store, pipeline, run).await?;
    let found = run.iter().zip(found);
    found
        .map(|(feed, found)| watch(store, feed, found))
        .collect()
}

/// Every reason why the table cannot be trusted with the feed's rows.
pub async fn problems<S: Store>(store: &mut S, target: &Target<S::Details>) -> Result<Vec<Error>> {
    let mut problems = misfits::of_columns(target);
    problems.extend(misfits::of_key(target));
    problems.extend(store.hazards(target).await?);
    Ok(Vec::from_iter(
        problems.into_iter().map(|p| p.at(place(&target.feed))),
    ))
}

/// Whether the feed has yet to take over rows that no pipeline wrote, which takes `--adopt`.
async fn adopts<S: Store>(store: &mut S, target: &Target<S::Details>, may: bool) -> Result<bool> {
    let unsettled = target.registration().is_none_or(|own| own.adopting);
    let adopts = unsettled && store.has_rows(target, target.foreign_rows()).await?;
    // A load into a table of its own would remove every other pipeline's rows.
    let inherits = !may
        && target.table.registrations.is_empty()
        && target.table.has_gid()
        && target.exclusive();
    if inherits
        && !store
            .has_rows(target, RowSet::WrittenBy(&target.feed.id))
            .await?
        && store.has_rows(target, RowSet::Mirrored).await?
    {
        let cause = "it holds another pipeline's rows, which the load would remove";
        let remedy = "give the sink another table; or, to replace them, run once with --adopt";
        return Err(Error::definite(cause)
            .remedy(remedy)
            .at(place(&target.feed)));
    }
    if adopts && !may {
        return Err(Error::definite("it holds rows that no graphtap pipeline wrote")
            .remedy(
                "`graphtap run --adopt` takes them over, and deletes those that the source lacks; \
                 or give the sink another table",
            )
            .at(place(&target.feed)));
    }
    Ok(adopts)
}

pub async fn check<S: Store>(store: &mut S, context: &Context, feeds: &[Arc<Feed>]) -> Vec<Error> {
    let mut all = match store.check(feeds).await {
        Ok(problems) => problems,
        Err(error) => return vec![error],
    };
    let (mut new_columns, mut targets) = (HashMap::new(), Vec::new());
    for some in feeds.chunks(S::FEEDS_AT_ONCE) {
        match find_all(store, &context.pipeline, some).await {
            Ok(found) => targets.extend(found),
            Err(error) => return [all, vec![error]].concat(),
        }
    }
    for (feed, target) in feeds.iter().zip(targets) {
        let mut found = Vec::new();
        let checked = async {
            if let Some(target) = target? {
                found = problems(store, &target).await?;
                return adopts(store, &target, context.adopt).await.map(drop);
            }
            let overrides = store.overrides(feed).await?;
            for column in &feed.shape.columns {
                let natural = S::Details::natural(column.ty);
                let ty = &overrides.get(&column.name).unwrap_or(&natural).full;
                let first = new_columns.entry((&feed.target, &column.name));
                let first = first.or_insert_with(|| ty.clone());
                if first != ty {
                    let name = printable(&column.name);
                    let cause = format!("its feeds give `{name}` as {first} and as {ty}");
                    let remedy = "cast them to one type, or give each its own table";
                    found.push(Error::definite(cause).remedy(remedy).at(place(feed)));
                }
            }
            store.may_create(feed).await
        };
        let failure = checked.await.err();
        for problem in found.into_iter().chain(failure) {
            if !all.contains(&problem) {
                all.push(problem);
            }
        }
    }
    all
}

/// The incarnation that the feed has now, given what has happened to its table since the baseline.
async fn incarnation<S: Store>(store: &mut S, target: &Target<S::Details>) -> Result<Incarnation> {
    let Some(own) = target.registration() else {
        return Ok(new_incarnation());
    };
    let intact = match target.baseline() {
        _ if own.empty => true,
        // Version 0.1 let a narrower type round the values, and kept no rows that had lost their key.
        None if own.loaded && own.baseline.is_none() => {
            target.mistyped().next().is_none()
                && !target.overlaps()
                && !store.altered_unwatched(target).await?
        }
        None => !own.loaded || target.mistyped().next().is_none(),
        Some(known) => {
            let mut intact = target.stored().all(|(_, _, column)| {
                (known.columns.get(&column.name)).is_some_and(|(id, _)| *id == column.id)
            });
            for (part, file) in &known.storage {
                if target.table.storage.get(part) != Some(file) {
                    if !store.has_rows(target, target.own_rows()).await? {
                        return Ok(new_incarnation());
                    }
                    intact = intact && store.moved_intact(target, *part).await?;
                }
            }
            intact
        }
    };
    Ok(match intact {
        true => own.incarnation.clone(),
        false => revised(&own.incarnation),
    })
}

/// Makes the tables of one of the [`runs`] exist and be watched, with the feeds registered on them.
pub async fn prepare<S: Store>(
    store: &mut S,
    context: &Context,
    run: &[Arc<Feed>],
) -> Result<Vec<Target<S::Details>>> {
    let found = lock_and_find(store, &context.pipeline, run).await?;
    let (mut existing, mut absent, mut overrides) = (Vec::new(), Vec::new(), Vec::new());
    for (feed, found) in run.iter().zip(found) {
        let Some(target) = found else {
            overrides.push(store.overrides(feed).await?);
            absent.push(feed.clone());
            existing.push(None);
            continue;
        };
        store.watch(&target.table)?;
        Error::all(problems(store, &target).await?)?;
        let adopting = adopts(store, &target, context.adopt).await?;
        existing.push(Some((target.table.created(), adopting, target)));
    }
    let mut created = Vec::new().into_iter();
    if !absent.is_empty() {
        let tables = Vec::from_iter(absent.iter().map(|feed| &**feed).zip(&overrides));
        store.create(&tables).await?;
        created = find_all(store, &context.pipeline, &absent)
            .await?
            .into_iter();
    }
    let mut targets = Vec::new();
    for (feed, existing) in run.iter().zip(existing) {
        let (created_table, adopting, mut target) = match existing {
            Some(existing) => existing,
            None => (
                true,
                false,
                watch(store, feed, created.next().unwrap_or(Ok(None))?)?,
            ),
        };
        register_feed(store, &mut target, created_table, adopting).await?;
        targets.push(target);
    }
    Ok(targets)
}

/// Registers the feed on its table as that is now, and makes room in a shared table's key.
async fn register_feed<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    created_table: bool,
    adopting: bool,
) -> Result<()> {
    let known = target.registration().cloned();
    if known.is_none() && target.overlaps() {
        store.interrupt_others(&target.table.name).await?;
    }
    let fresh = || Registration {
        feed: target.feed.id.clone(),
        pipeline: target.pipeline.clone(),
        network: target.feed.deployment.network.clone(),
        table: target.table.name.clone(),
        created_table,
        adopting,
        incarnation: Incarnation::default(),
        loaded: false,
        empty: true,
        load: None,
        baseline: None,
        unwatched_since: None,
    };
    let own = Registration {
        incarnation: incarnation(store, target).await?,
        baseline: Some(target.table.baseline()),
        unwatched_since: None,
        ..known.unwrap_or_else(fresh)
    };
    register(store, target, own).await?;
    let joins = target.shared() && target.key().is_none();
    if let Some(key) = target.shared_key().filter(|_| joins) {
        alter(store, target, Alteration::Key(&key)).await?;
    }
    Ok(())
}

pub async fn register<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    registration: Registration,
) -> Result<()> {
    let all = &mut target.table.registrations;
    if !all.contains(&registration) {
        store.register(&registration).await?;
        all.retain(|other| other.feed != registration.feed);
        all.push(registration);
    }
    Ok(())
}

/// Alters the table, and moves its feeds' baselines, so that none takes this for a user's doing.
pub async fn alter<S: Store>(
    store: &mut S,
    target: &mut Target<S::Details>,
    what: Alteration<'_>,
) -> Result<()> {
    let before = Some(target.table.baseline());
    store.alter(target, what).await?;
    *target = open(store, &target.pipeline, &target.feed).await?;
    for mut registration in target.table.registrations.clone() {
        if registration.baseline == before {
            registration.baseline = Some(target.table.baseline());
            register(store, target, registration).await?;
        }
    }
    Ok(())
}

//! A pipeline's life: checks, the lock, then its tasks until it stops.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{try_join, try_join3};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::demand::Demand;
use super::pipeline::Pipeline;
use super::preflight::Preflight;
use super::state_folder::StateFolder;
use super::subscriptions::WalReaders;
use super::upkeep::{Desired, Upkeep};
use super::wal_reader::WalReader;
use super::worker::Worker;
use crate::engine::{Consent, Settings};
use crate::model::{Error, Result};
use crate::retry::Backoff;
use crate::source::PipelineLock;

/// How long sinks get to commit when the pipeline stops. What they miss is done again next time.
const GRACE: Duration = Duration::from_secs(6);
/// A single run is the only chance to release its log, so it takes the time for that.
const SINGLE_RUN_GRACE: Duration = Duration::from_secs(600);
const STANDBY_POLL: Duration = Duration::from_millis(500);

struct Started {
    lock: PipelineLock,
    preflight: Preflight,
    desired: Desired,
    consent: Consent,
}

/// Why the pipeline's tasks ended without an error.
enum End {
    Done,
    LockTaken,
}

/// Runs until `stop`, until every destination has stopped with an error, or with `once` until all
/// is delivered.
pub async fn run(pipeline: Arc<Pipeline>, stop: CancellationToken) -> Result<()> {
    pipeline
        .plan
        .notes
        .iter()
        .for_each(|note| tracing::info!("{note}"));
    let mut consent = None;
    let outcome = loop {
        let started = match stop
            .run_until_cancelled(start(&pipeline, &mut consent))
            .await
        {
            Some(Ok(started)) => started,
            Some(Err(error)) => break Err(error),
            None => break Ok(()),
        };
        match serve(&pipeline, started, stop.child_token()).await {
            Ok(End::LockTaken) => tracing::warn!("another process has taken the pipeline over"),
            ended => break ended.map(drop),
        }
    };
    pipeline
        .monitor
        .update(|report| report.stop(outcome.as_ref().err()));
    outcome
}

/// Waits until the source answers, the checks pass and the lock is free.
async fn start(pipeline: &Pipeline, consent: &mut Option<Consent>) -> Result<Started> {
    let mut backoff = Backoff::default();
    loop {
        match try_start(pipeline, consent).await {
            Err(error) if error.is_transient() => {
                pipeline
                    .monitor
                    .update(|report| report.set_error(Some(&error)));
                tokio::time::sleep(backoff.after(&error)).await;
            }
            started => return started,
        }
    }
}

/// `consent` is settled once, so that a standby never accepts a loss that comes while it waits.
async fn try_start(pipeline: &Pipeline, consent: &mut Option<Consent>) -> Result<Started> {
    let primary = pipeline.source.primary();
    let connect = async {
        primary.connect_ahead().await;
        Ok(())
    };
    let (mut preflight, ()) = tokio::try_join!(check(pipeline), connect)?;
    let advice = preflight.shards.values().flat_map(|shard| &shard.advice);
    advice.for_each(|advice| tracing::warn!("{advice}"));

    let consent = match (&*consent, &pipeline.options.accept_loss) {
        (Some(settled), _) => settled.clone(),
        (None, None) => Consent::default(),
        (None, Some(ids)) if !ids.is_empty() => Consent(ids.iter().cloned().collect()),
        (None, Some(_)) => consent
            .insert(announced_losses(pipeline, &preflight).await?)
            .clone(),
    };

    primary.install().await?;
    let mut waited = false;
    let lock = loop {
        if let Some(lock) = primary.try_lock().await? {
            break lock;
        }
        if !std::mem::replace(&mut waited, true) {
            let which = match pipeline.store.runs_other_plan(&preflight.identity).await? {
                true => "a different plan under this pipeline's name",
                false => "this pipeline",
            };
            tracing::info!("another process runs {which}; waiting as a standby");
            pipeline
                .monitor
                .update(|report| (report.standby, report.error) = (true, None));
        }
        (preflight.destinations.iter_mut()).for_each(|check| check.sink = None);
        tokio::time::sleep(STANDBY_POLL).await;
    };
    if waited {
        tracing::info!("taking over");
        preflight = check(pipeline).await?;
    }
    let store = &pipeline.store;
    let (last, stored) = try_join(pipeline.last_report(), store.identity()).await?;
    pipeline.monitor.update(|report| report.start_after(last));
    // Again, since the lock's last holder may have recorded another meanwhile.
    store.check_identity(&preflight.identity, stored.as_ref())?;
    let is_edited = stored.is_some_and(|stored| !stored.has_plan_of(&preflight.identity));
    let is_refused = (is_edited || pipeline.options.adopt)
        && refuse_losses(pipeline, &mut preflight, &consent).await?;
    let record = async {
        match is_refused {
            true => Ok(()),
            false => store.record_identity(&preflight.identity).await,
        }
    };
    let ((), source, repairs) = try_join3(record, store.mark_source(), store.repairs()).await?;
    preflight.source = source;
    let desired = Desired {
        resolution: preflight.resolution.clone(),
        repairs,
    };
    Ok(Started {
        lock,
        preflight,
        desired,
        consent,
    })
}

/// Stops the destinations that an edit or `--adopt` would cost something, before their engines open.
/// An engine would first give up their places in the log, and then undoing the edit would be too
/// late. Returns whether it stopped any.
async fn refuse_losses(
    pipeline: &Pipeline,
    preflight: &mut Preflight,
    consent: &Consent,
) -> Result<bool> {
    if pipeline.options.adopt {
        // Nothing counts a sink's rows later, so it must answer now.
        let unasked = preflight
            .destinations
            .iter()
            .flat_map(|check| &check.problems);
        Error::all(
            unasked
                .filter(|problem| problem.is_transient())
                .cloned()
                .collect(),
        )?;
    }
    let mut any = false;
    for forecast in preflight.forecasts(pipeline).await? {
        let losses = forecast.losses();
        let refusals = consent.refusals(&losses);
        let index = pipeline
            .destinations
            .iter()
            .position(|known| known.name == forecast.name);
        if let Some(index) = index.filter(|_| !refusals.is_empty()) {
            preflight.destinations[index].problems.extend(refusals);
            let ids = losses.into_iter().map(|loss| loss.id).collect();
            pipeline
                .monitor
                .destination(index, |report| report.losses = ids);
            any = true;
        }
    }
    Ok(any)
}

/// A first start needs every destination to be right, so that a refusal changes nothing. Later, one
/// that is wrong must not keep the others from going on. What could not be checked now is checked
/// again before it is used.
async fn check(pipeline: &Pipeline) -> Result<Preflight> {
    let preflight = Preflight::run(pipeline).await?;
    let definite = |problems: &[Error]| problems.iter().any(|problem| !problem.is_transient());
    let has_run = preflight.shards.values().any(|shard| shard.has_slot)
        || preflight
            .destinations
            .iter()
            .flat_map(|check| &check.checkpoint)
            .any(|stored| stored.sequence > 0);
    let some_can_run = preflight
        .destinations
        .iter()
        .any(|check| !definite(&check.problems));
    if has_run && some_can_run && !definite(&preflight.problems) {
        return Ok(preflight);
    }
    let mut problems = preflight.all_problems();
    problems.retain(|problem| !problem.is_transient());
    let Err(error) = Error::all(problems) else {
        return Ok(preflight);
    };
    if has_run && !preflight.name_is_taken {
        // For `status`. The error itself is about to be shown, so a failure here is of no interest.
        let _ = async {
            let mut report = pipeline.last_report().await?;
            report.stop(Some(&error));
            pipeline.store.report(&report.to_json()).await
        }
        .await;
    }
    Err(error)
}

/// What a bare `--accept-loss` accepts: the losses that the last run stopped at or, if it stopped
/// at none, those that `validate` names now. One that comes later is never among them.
async fn announced_losses(pipeline: &Pipeline, preflight: &Preflight) -> Result<Consent> {
    let last = pipeline.last_report().await?;
    let stopped_at = last
        .destinations
        .iter()
        .flat_map(|destination| &destination.losses);
    let mut consent = Consent(stopped_at.cloned().collect());
    if consent.0.is_empty() {
        let losses = preflight
            .forecasts(pipeline)
            .await?
            .into_iter()
            .flat_map(|forecast| forecast.losses());
        consent.0.extend(losses.map(|loss| loss.id));
    }
    Ok(consent)
}

async fn serve(pipeline: &Arc<Pipeline>, started: Started, stop: CancellationToken) -> Result<End> {
    let Started {
        mut lock,
        preflight,
        desired,
        consent,
    } = started;
    let demand = Arc::new(Demand::new(
        pipeline.destinations.len(),
        if pipeline.options.releases_wal {
            pipeline.options.max_retained_wal
        } else {
            u64::MAX
        },
    ));
    let (desired, _) = watch::channel(desired);
    let (mut readers, mut workers, mut handles) =
        (JoinSet::new(), JoinSet::new(), WalReaders::new());
    for shard in pipeline.source.shards() {
        let (reader, handle) = WalReader::new(shard.clone(), demand.clone());
        readers.spawn(reader.run().in_current_span());
        handles.insert(shard.name.clone(), handle);
    }
    let state_dir = pipeline.options.state_dir.as_ref();
    let state = state_dir.map(|dir| StateFolder::new(dir, &preflight.source, &pipeline.plan.name));
    state
        .iter()
        .for_each(|it| it.retain(&pipeline.destinations));
    for (index, check) in preflight.destinations.into_iter().enumerate() {
        let settings = Settings {
            source: preflight.source.clone(),
            capabilities: pipeline.destinations[index].capabilities(),
            consent: consent.clone(),
            catch_up_bytes: pipeline.options.catch_up_bytes,
            recovering: !check.problems.is_empty(),
            state_folder: state
                .as_ref()
                .map(|it| it.of(&pipeline.destinations[index])),
        };
        let worker = Worker::new(
            pipeline,
            index,
            settings,
            &handles,
            &demand,
            desired.subscribe(),
            &stop,
        );
        workers.spawn(worker.run(check.problems, check.sink).in_current_span());
    }

    let upkeep = Upkeep {
        pipeline,
        demand: &demand,
        desired: &desired,
        consent: &consent,
    };
    let mut errors = Vec::new();
    let mut outcome = tokio::select! {
        () = join(&mut workers, &mut errors) => Ok(End::Done),
        () = stop.cancelled() => Ok(End::Done),
        () = upkeep.watch(&mut lock) => Ok(End::LockTaken),
        () = upkeep.tidy() => Ok(End::Done),
        _ = readers.join_next() => Err(Error::definite("the task that reads the log has ended").remedy("report this as a bug")),
    };
    stop.cancel();
    if tokio::time::timeout(GRACE, join(&mut workers, &mut errors))
        .await
        .is_err()
    {
        tracing::debug!("stopping without a sink's answer");
    }
    if let Ok(End::Done) = outcome {
        outcome = Error::all(errors).map(|()| End::Done);
    }
    drop((workers, handles));

    if !matches!(outcome, Ok(End::LockTaken)) {
        pipeline
            .monitor
            .update(|report| report.stop(outcome.as_ref().err()));
        let patience = if pipeline.options.once && outcome.is_ok() {
            SINGLE_RUN_GRACE
        } else {
            GRACE / 3
        };
        let leave = async {
            while readers.join_next().await.is_some() {}
            upkeep.leave().await;
        };
        // The report goes first, since it has the losses that the next run may accept.
        let leave = futures_util::future::join(upkeep.store_report(), leave);
        if tokio::time::timeout(patience, leave).await.is_err() {
            tracing::debug!("stopping without the source's answer");
        }
    }
    outcome
}

/// Waits for all workers. One that stops with an error leaves the others running.
async fn join(workers: &mut JoinSet<Result<()>>, errors: &mut Vec<Error>) {
    while let Some(ended) = workers.join_next().await {
        let bug = |error| {
            Error::definite(format!("a worker failed: {error}")).remedy("report this as a bug")
        };
        if let Err(error) = ended.map_err(bug).flatten() {
            if !workers.is_empty() {
                tracing::error!("a sink has stopped, and the others go on: {error}");
            }
            if !errors.contains(&error) {
                errors.push(error);
            }
        }
    }
}

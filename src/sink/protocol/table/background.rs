//! Takes a slow step of a load on a second connection, so that the other tables go on meanwhile.
//!
//! Building a key and merging a staging table each take seconds for a million rows. Neither needs the
//! checkpoint's transaction, as long as the load stands still at a committed position meanwhile:
//!
//! - A key that is built twice, or never used, does no harm.
//! - A merge leaves the table as the source was at that position, and records [`LoadPath::Merged`] with
//!   it. The rest of the replay then goes into the table itself, as that of a first load does. Readers
//!   see the old rows or the new, and the progress row stands still until the load has ended.
//!
//! The second transaction commits by itself, so the writer never waits for it for ever. It is used
//! only where the writer need not wait at all: on tables that nothing ties to the rows that it writes.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::description::Dialect;
use super::registration::LoadPath;
use super::store::{Commit, Loan, Store, Tables};
use super::target::Target;
use super::{load, setup};
use crate::model::{Error, Result};
use crate::sink::{Feed, LoadStep};

type Outcome<S> = (S, Vec<Target<<S as Tables>::Details>>);

pub struct Job<S: Store> {
    pub feeds: Vec<Arc<Feed>>,
    task: AbortOnDropHandle<Result<Outcome<S>>>,
}

/// What a second connection needs to take the step, unless it has no slow part or cannot be taken there.
pub fn loans<D: Dialect>(step: &LoadStep, targets: &[Arc<Target<D>>]) -> Option<Vec<Loan>> {
    let (mut loans, mut is_slow) = (Vec::new(), false);
    for target in targets {
        let alters = match (step, target.load_path()) {
            (LoadStep::EndCopy(_), Some(LoadPath::Staged)) => Some(false),
            (LoadStep::EndCopy(_), Some(LoadPath::AppendedWithoutKey)) => Some(true),
            (LoadStep::Finish(_), Some(LoadPath::Staged)) => {
                let alters = target.needs_columns() || target.needs_key();
                if !target.table.plain || target.shared() && (alters || target.contested()) {
                    return None;
                }
                Some(alters)
            }
            _ => None,
        };
        is_slow |= alters.is_some();
        loans.push(Loan {
            feed: target.feed.id.clone(),
            table: target.table.name.clone(),
            alters: alters.unwrap_or(false),
        });
    }
    is_slow.then_some(loans)
}

impl<S: Store> Job<S> {
    pub fn start(store: S, pipeline: &str, step: &LoadStep) -> Self {
        let task = tokio::spawn(run(store, pipeline.to_owned(), step.clone()));
        Self {
            feeds: step.feeds(),
            task: AbortOnDropHandle::new(task),
        }
    }

    pub fn is_done(&self) -> bool {
        self.task.is_finished()
    }

    /// The second connection, and the targets as it has left them.
    pub async fn outcome(self) -> Result<Outcome<S>> {
        self.task
            .await
            .map_err(|error| Error::transient(error.to_string()))?
    }
}

async fn run<S: Store>(mut store: S, pipeline: String, step: LoadStep) -> Result<Outcome<S>> {
    let mut targets = Vec::new();
    for run in setup::runs::<S>(&step.feeds()) {
        for mut target in setup::lock(&mut store, &pipeline, run).await? {
            match &step {
                LoadStep::EndCopy(_) => load::end_copy(&mut store, &mut target).await?,
                LoadStep::Finish(loaded) if target.load_path() == Some(LoadPath::Staged) => {
                    load::merge(&mut store, &mut target, &loaded[targets.len()]).await?;
                    load::take_path(&mut store, &mut target, LoadPath::Merged).await?;
                }
                LoadStep::Finish(_) => {}
            }
            targets.push(target);
        }
    }
    store.flush().await?;
    store.commit(Commit::default()).await?;
    Ok((store, targets))
}

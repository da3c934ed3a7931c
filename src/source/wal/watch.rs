//! Lets a far source confirm after each block, with no round trip, that the log still carries its tables.
//!
//! Asking would put a round trip between a block's arrival and its commit. So a few pairs of
//! statements always wait on the server: the first ends when a watched head moves, and the second
//! is the check that would have been asked for. Its answer travels beside the block.
//!
//! The first notes the end of the WAL before the second takes its snapshot. An answer therefore
//! says of the log up to that place just what asking would. Where none comes in time, or it shows
//! any change, the source is asked after all.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join;
use futures_util::{StreamExt, stream};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch::Sender;

use super::publication::{Publication, Tapped};
use crate::database::{classify, column};
use crate::model::{Lsn, Result};
use crate::source::connections::lsn;
use crate::source::contract::WalSpan;

/// Below this round trip, asking is as quick as the server's polling.
const FAR: Duration = Duration::from_millis(8);
/// The server polls so many times a round trip, within these bounds.
const POLLS_PER_TRIP: u32 = 10;
const POLL_BOUNDS: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(20));
const WAITING_PAIRS: usize = 4;
/// A deployment is watched for this long after its last block, and a watch that has ended, or has
/// found the source near, is not begun again for as long.
const MEMORY: Duration = Duration::from_secs(60);

/// Ends when one of the heads `{ids}` has moved since the last time, or after a second. It looks at
/// them only when some transaction has ended, and holds no lock while it sleeps.
const AWAIT_MOVE: &str = "
    do $$
    declare
      deadline timestamptz := clock_timestamp() + '1s';
      seen text[] := string_to_array(coalesce(current_setting('graphtap.heads', true), ''), ',');
      heads text[];
      moved text;
      looked text;
    begin
      while moved is null and clock_timestamp() < deadline loop
        if looked is distinct from pg_current_snapshot()::text then
          looked := pg_current_snapshot()::text;
          select array_agg(head), string_agg('sgd' || id, ',') filter (where head <> all (seen))
            into heads, moved
            from (select id, id || ':' || xmin from subgraphs.head where id in ({ids})) h (id, head);
          commit;
        else
          perform pg_sleep({seconds});
        end if;
      end loop;
      perform set_config('graphtap.heads', coalesce(array_to_string(heads, ','), ''), false),
              set_config('graphtap.moved', coalesce(moved || ',subgraphs', ''), false),
              set_config('graphtap.lsn', pg_current_wal_insert_lsn()::text, false);
    end $$";

/// Per table, a stretch of the log that has carried it: since where, and until where.
type Answers = HashMap<Tapped, (Lsn, Lsn)>;

#[derive(Default)]
pub struct Watch {
    state: Mutex<State>,
    answers: Sender<Answers>,
}

#[derive(Default)]
struct State {
    /// When each deployment last had a block.
    moving: HashMap<i32, Instant>,
    stage: Stage,
}

#[derive(Default, Clone, Copy)]
enum Stage {
    #[default]
    NotBegun,
    Beginning,
    Watching {
        round_trip: Duration,
    },
    Ended(Instant),
}

impl Watch {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Whether the caller is to [`run`](Self::run) it now.
    pub fn begin(&self) -> bool {
        let stage = &mut self.state().stage;
        let begins = match *stage {
            Stage::NotBegun => true,
            Stage::Ended(at) => at.elapsed() > MEMORY,
            Stage::Beginning | Stage::Watching { .. } => false,
        };
        if begins {
            *stage = Stage::Beginning;
        }
        begins
    }

    /// Whether the source has said, or says in a moment, that the log carried all of these.
    pub async fn vouches_for(&self, spans: &[&WalSpan]) -> bool {
        let (mut were_watched, now) = (true, Instant::now());
        let stage = {
            let mut state = self.state();
            for span in spans {
                were_watched &= state.moving.insert(span.deployment.key.id, now).is_some();
            }
            state.stage
        };
        let (Stage::Watching { round_trip }, true) = (stage, were_watched) else {
            return false;
        };
        let tables = Vec::from_iter(spans.iter().map(|span| (span, Tapped::of_span(span))));
        let covered = |answers: &Answers| {
            tables.iter().all(|(span, tables)| {
                let covers = |(since, until): &(Lsn, Lsn)| {
                    *since <= span.since && span.until.is_some_and(|end| end <= *until)
                };
                (tables.iter()).all(|table| answers.get(table).is_some_and(covers))
            })
        };
        let mut answers = self.answers.subscribe();
        let answered = tokio::time::timeout(round_trip / 2, answers.wait_for(covered)).await;
        answered.is_ok_and(|answer| answer.is_ok())
    }

    /// Watches until no deployment moves any more, if the source is far.
    pub async fn run(&self, publication: Result<Publication<'_>>) {
        if let Err(error) = async { self.watch(publication?).await }.await {
            tracing::debug!("cannot watch the heads: {}", error.message);
        }
        self.state().stage = Stage::Ended(Instant::now());
        self.answers.send_replace(Answers::new());
    }

    async fn watch(&self, publication: Publication<'_>) -> Result<()> {
        let (link, mut round_trip) = (publication.db.link.client().await?, Duration::MAX);
        for _ in 0..3 {
            let start = Instant::now();
            link.batch_execute("").await.map_err(classify)?;
            round_trip = round_trip.min(start.elapsed());
            if round_trip < FAR {
                return Ok(());
            }
        }
        let client: Arc<_> = publication.db.dedicated().await?;
        let check = Publication::versions_sql(
            "string_to_array(current_setting('graphtap.moved'), ',')",
            "current_setting('graphtap.lsn')::pg_lsn",
        );
        let check = client.prepare(&check).await.map_err(classify)?;
        let poll = (round_trip / POLLS_PER_TRIP).clamp(POLL_BOUNDS.0, POLL_BOUNDS.1);
        let wait = AWAIT_MOVE.replace("{seconds}", &poll.as_secs_f64().to_string());
        let pair = |ids: String| {
            let (wait, client, check) = (wait.replace("{ids}", &ids), &client, &check);
            let name = &publication.name;
            async move {
                let (waited, rows) =
                    join(client.batch_execute(&wait), client.query(check, &[name])).await;
                waited.and(rows).map_err(classify)
            }
        };
        let pairs = std::iter::from_fn(|| self.moving_ids()).map(pair);
        let mut pairs = stream::iter(pairs).buffered(WAITING_PAIRS);
        self.state().stage = Stage::Watching { round_trip };
        while let Some(rows) = pairs.next().await {
            let mut unchanged = Vec::new();
            for row in rows? {
                let table = Tapped::of(&row)?;
                if publication.verified.is(&table, column(&row, 3)?) {
                    unchanged.push((table, (lsn(&row, 2)?, lsn(&row, 4)?)));
                }
            }
            self.answers
                .send_modify(|answers| answers.extend(unchanged));
        }
        Ok(())
    }

    fn moving_ids(&self) -> Option<String> {
        let moving = &mut self.state().moving;
        moving.retain(|_, last| last.elapsed() < MEMORY);
        let ids = Vec::from_iter(moving.keys().map(i32::to_string));
        (!ids.is_empty()).then(|| ids.join(", "))
    }
}

//! Reads one shard's log for all destinations, and lets the slot follow the slowest.
//!
//! The stream starts at the earliest place that a subscriber wants. A subscriber that stays full is
//! dropped, and subscribes again when it can, so a blocked sink stalls neither the others nor the
//! source. With no subscribers there is no replication connection.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, MissedTickBehavior, timeout};

use super::demand::Demand;
use crate::engine::WalRequest;
use crate::interpret::Transaction;
use crate::model::{Deployment, Error, Lsn, Result};
use crate::source::{Decoder, SILENCE, Shard, Wal, WalEvent};

/// The bytes of transactions that may wait for one destination.
const QUEUE_BYTES: usize = 8 << 20;
const TICK: Duration = Duration::from_millis(500);
/// How long a full subscriber may hold up the stream: in all while others wait, and otherwise at once.
const PATIENCE_SHARED: Duration = Duration::from_secs(1);
const PATIENCE_ALONE: Duration = Duration::from_secs(5);
/// How long a stream that may not confirm runs, at least, before it is closed to advance the slot.
const SHORTEST_STREAM: Duration = Duration::from_secs(5);
/// Skipping this much log is quicker without the stream.
pub const WORTH_SKIPPING: u64 = 16 << 20;

pub enum Delivery {
    Wal {
        transaction: Option<Arc<Transaction>>,
        reached: Lsn,
        /// Its share of the queue.
        _permit: OwnedSemaphorePermit,
    },
    Failed(Error),
}

struct Subscriber {
    /// Its `from` moves on with each delivery.
    request: WalRequest,
    queue: mpsc::UnboundedSender<Delivery>,
    room: Arc<Semaphore>,
    /// How long others have had nothing to do because this one was full.
    held_up: Duration,
}

impl Subscriber {
    fn is_idle(&self) -> bool {
        self.room.available_permits() == QUEUE_BYTES
    }

    fn wants(&self, transaction: &Transaction) -> bool {
        let mut ids = transaction.deployments.iter().map(|own| own.deployment);
        transaction.commit >= self.request.from
            && ids.any(|id| {
                self.request
                    .deployments
                    .iter()
                    .any(|wanted| wanted.key.id == id)
            })
    }

    /// Returns whether it is still there.
    fn send(
        &mut self,
        transaction: Option<Arc<Transaction>>,
        reached: Lsn,
        _permit: OwnedSemaphorePermit,
    ) -> bool {
        self.request.from = reached;
        self.queue
            .send(Delivery::Wal {
                transaction,
                reached,
                _permit,
            })
            .is_ok()
    }
}

#[derive(Clone)]
pub struct WalReaderHandle(mpsc::UnboundedSender<Subscriber>);

impl WalReaderHandle {
    /// Every transaction that the request asks for, until the queue closes.
    pub fn subscribe(&self, request: WalRequest) -> mpsc::UnboundedReceiver<Delivery> {
        let (queue, deliveries) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(QUEUE_BYTES));
        // A reader ends only when the pipeline stops.
        let _ = self.0.send(Subscriber {
            request,
            queue,
            room,
            held_up: Duration::ZERO,
        });
        deliveries
    }
}

pub struct WalReader {
    shard: Arc<Shard>,
    demand: Arc<Demand>,
    arrivals: mpsc::UnboundedReceiver<Subscriber>,
    subscribers: Vec<Subscriber>,
}

/// One replication connection.
struct Connection {
    wal: Wal,
    deployments: Vec<Arc<Deployment>>,
    /// Every transaction before this has been passed on.
    reached: Lsn,
    confirmed: Lsn,
    opened: Instant,
    /// The count of messages when it last rose.
    heard: (u64, Instant),
}

impl WalReader {
    pub fn new(shard: Arc<Shard>, demand: Arc<Demand>) -> (Self, WalReaderHandle) {
        let (handle, arrivals) = mpsc::unbounded_channel();
        let subscribers = Vec::new();
        (
            Self {
                shard,
                demand,
                arrivals,
                subscribers,
            },
            WalReaderHandle(handle),
        )
    }

    /// Runs until every handle is dropped.
    pub async fn run(mut self) {
        loop {
            while let Ok(subscriber) = self.arrivals.try_recv() {
                self.subscribers.push(subscriber);
            }
            self.subscribers
                .retain(|subscriber| !subscriber.queue.is_closed());
            if !self.subscribers.is_empty() {
                if let Err(error) = self.stream().await {
                    self.fail(|_| true, &error);
                }
                continue;
            }
            match timeout(Duration::from_secs(2), self.arrivals.recv()).await {
                Ok(Some(subscriber)) => self.subscribers.push(subscriber),
                Ok(None) => return,
                // A source that is away shows in the engines' own checks.
                Err(_) => drop(advance_idle_slot(&self.shard, &self.demand, 0).await),
            }
        }
    }

    fn fail(&mut self, which: impl Fn(&Subscriber) -> bool, error: &Error) {
        for subscriber in self
            .subscribers
            .extract_if(.., |subscriber| which(subscriber))
        {
            // It may have left already.
            let _ = subscriber.queue.send(Delivery::Failed(error.clone()));
        }
    }

    fn earliest(&self) -> Option<Lsn> {
        self.subscribers
            .iter()
            .map(|subscriber| subscriber.request.from)
            .min()
    }

    async fn connect(&mut self) -> Result<Option<Connection>> {
        let confirmed = advance_idle_slot(&self.shard, &self.demand, WORTH_SKIPPING).await?;
        let confirmed =
            confirmed.ok_or_else(|| Error::transient("the replication slot is gone"))?;
        // Postgres would start later without a word.
        let passed = Error::transient("the slot has moved past the sink");
        self.fail(|subscriber| subscriber.request.from < confirmed, &passed);
        (self.subscribers).retain(|subscriber| !subscriber.queue.is_closed());
        let Some(from) = self.earliest() else {
            return Ok(None);
        };
        let wanted = self
            .subscribers
            .iter()
            .flat_map(|subscriber| &subscriber.request.deployments);
        let deployments = Vec::from_iter(wanted.cloned());
        let wal = self
            .shard
            .stream_wal(from, Decoder::new(deployments.clone()))
            .await?;
        // Now that the slot is ours, no one can have replaced it since it was looked at.
        let slot = self.shard.link().promptly(self.shard.slot()).await?;
        if slot.is_none_or(|slot| slot.confirmed > from) {
            return Err(Error::transient("the replication slot was replaced"));
        }
        Ok(Some(Connection {
            wal,
            deployments,
            reached: from,
            confirmed,
            opened: Instant::now(),
            heard: (0, Instant::now()),
        }))
    }

    /// Streams until the subscribers need the stream to start somewhere else, or not at all.
    async fn stream(&mut self) -> Result<()> {
        let Some(mut connection) = self.connect().await? else {
            return Ok(());
        };
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    self.tick(&mut connection).await?;
                    if self.is_better_closed(&connection) {
                        return Ok(());
                    }
                }
                arrival = self.arrivals.recv() => {
                    let Some(subscriber) = arrival else {
                        self.subscribers.clear();
                        return self.tick(&mut connection).await;
                    };
                    let fits = subscriber.request.is_within(&connection.deployments, connection.reached);
                    self.subscribers.push(subscriber);
                    if !fits {
                        return Ok(());
                    }
                }
                event = connection.wal.next() => match event? {
                    WalEvent::Transaction(transaction) => {
                        self.pass_on(transaction, &mut connection).await?;
                        if self.subscribers.is_empty() {
                            return self.tick(&mut connection).await;
                        }
                    }
                    WalEvent::Keepalive { reached, wants_reply } => {
                        connection.reached = connection.reached.max(reached.unwrap_or_default());
                        if wants_reply {
                            connection.wal.reply(connection.reached, None, false).await?;
                        }
                    }
                },
            }
        }
    }

    /// Whether the slot should be advanced without the stream, or the stream is not needed.
    fn is_better_closed(&self, connection: &Connection) -> bool {
        let Connection {
            confirmed, reached, ..
        } = *connection;
        let releasable = || {
            self.demand
                .floor(&self.shard.name, confirmed, reached)
                .since(confirmed)
        };
        self.earliest()
            .is_none_or(|from| from.since(reached) > WORTH_SKIPPING)
            || connection.opened.elapsed() > SHORTEST_STREAM && releasable() > WORTH_SKIPPING
    }

    async fn tick(&mut self, connection: &mut Connection) -> Result<()> {
        let Connection {
            wal,
            reached,
            confirmed,
            heard,
            ..
        } = connection;
        self.subscribers.retain_mut(|subscriber| {
            // These take room too, or a stalled sink's queue would grow without end.
            let permit = subscriber
                .room
                .clone()
                .try_acquire_many_owned(size_of::<Delivery>() as u32);
            match permit {
                Ok(permit) if subscriber.request.from < *reached => {
                    subscriber.send(None, *reached, permit)
                }
                _ => !subscriber.queue.is_closed(),
            }
        });
        if heard.0 != wal.messages() {
            *heard = (wal.messages(), Instant::now());
        } else if heard.1.elapsed() > SILENCE {
            return Err(Error::transient(
                "the replication connection has gone silent",
            ));
        }
        if !self.shard.may_confirm() {
            return wal.reply(*reached, None, true).await;
        }
        *confirmed = self.demand.floor(&self.shard.name, *confirmed, *reached);
        wal.reply(*reached, Some(*confirmed), true).await
    }

    async fn pass_on(
        &mut self,
        transaction: Transaction,
        connection: &mut Connection,
    ) -> Result<()> {
        let (transaction, mut index) = (Arc::new(transaction), 0);
        let share = transaction.size().min(QUEUE_BYTES) as u32;
        let others_wait = self.subscribers.iter().any(Subscriber::is_idle);
        let patience = if others_wait {
            PATIENCE_SHARED
        } else {
            PATIENCE_ALONE
        };
        while let Some(subscriber) = self.subscribers.get_mut(index) {
            if subscriber.is_idle() {
                subscriber.held_up = Duration::ZERO;
            }
            if subscriber.wants(&transaction) {
                let started = Instant::now();
                let permit = loop {
                    match timeout(TICK, subscriber.room.clone().acquire_many_owned(share)).await {
                        Err(_) if started.elapsed() < patience => {
                            connection
                                .wal
                                .reply(connection.reached, None, false)
                                .await?
                        }
                        waited => break waited.ok().and_then(Result::ok),
                    }
                };
                if others_wait {
                    subscriber.held_up += started.elapsed();
                }
                let permit = permit.filter(|_| subscriber.held_up < PATIENCE_SHARED);
                if !permit.is_some_and(|permit| {
                    subscriber.send(Some(transaction.clone()), transaction.end, permit)
                }) {
                    self.subscribers.remove(index);
                    continue;
                }
            }
            index += 1;
        }
        connection.reached = connection.reached.max(transaction.end);
        Ok(())
    }
}

/// Advances a slot that no stream is using, if it can go further than `at_least`. Returns where it
/// is, if it exists.
pub async fn advance_idle_slot(
    shard: &Shard,
    demand: &Demand,
    at_least: u64,
) -> Result<Option<Lsn>> {
    let Some((slot, end)) = shard.slot_and_log_end().await? else {
        return Ok(None);
    };
    let floor = demand.floor(&shard.name, slot.confirmed, end);
    if !slot.usable || floor.since(slot.confirmed) <= at_least {
        return Ok(slot.usable.then_some(slot.confirmed));
    }
    shard.advance_slot(floor).await?;
    Ok(Some(floor))
}

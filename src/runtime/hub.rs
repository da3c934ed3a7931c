//! Reads one shard's log for all destinations, and lets the slot follow the slowest.
//!
//! The stream starts at the earliest place that a subscriber wants. A subscriber that stays full is
//! dropped, and subscribes again when it can, so a blocked sink stalls neither the others nor the
//! source. With no subscribers there is no replication connection.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, MissedTickBehavior};

use super::holds::Holds;
use crate::interpret::Transaction;
use crate::model::{Deployment, Error, Lsn, Result};
use crate::source::{Decoder, Shard, Wal, WalEvent};

/// The bytes of transactions that may wait for one destination.
const QUEUE_BYTES: usize = 8 << 20;
const TICK: Duration = Duration::from_millis(500);
/// How long a full subscriber may hold up the stream: in all while others wait, and otherwise at once.
const PATIENCE_SHARED: Duration = Duration::from_secs(1);
const PATIENCE_ALONE: Duration = Duration::from_secs(5);
/// Each tick asks for a reply, which a server busy decoding gives within half of its own timeout.
const SILENCE: Duration = Duration::from_secs(45);
/// Skipping this much log is quicker without the stream.
pub const WORTH_SKIPPING: u64 = 16 << 20;

/// A permit is its delivery's share of the queue.
pub enum Delivery {
    Transaction(Arc<Transaction>, OwnedSemaphorePermit),
    Reached(Lsn, OwnedSemaphorePermit),
    Failed(Error),
}

pub struct Subscriber {
    deployments: Vec<Arc<Deployment>>,
    from: Lsn,
    queue: mpsc::UnboundedSender<Delivery>,
    room: Arc<Semaphore>,
    /// How long others have had nothing to do because this one was full.
    held_up: Duration,
}

/// Where subscribers go.
#[derive(Clone)]
pub struct HubHandle(mpsc::UnboundedSender<Subscriber>);

impl HubHandle {
    /// Every transaction on these deployments from `from` on, until the queue closes.
    pub fn subscribe(
        &self,
        deployments: Vec<Arc<Deployment>>,
        from: Lsn,
    ) -> mpsc::UnboundedReceiver<Delivery> {
        let (queue, deliveries) = mpsc::unbounded_channel();
        // A hub ends only when the pipeline stops.
        let _ = self.0.send(Subscriber {
            deployments,
            from,
            queue,
            room: Arc::new(Semaphore::new(QUEUE_BYTES)),
            held_up: Duration::ZERO,
        });
        deliveries
    }
}

pub struct Hub {
    shard: Arc<Shard>,
    holds: Arc<Holds>,
    arrivals: mpsc::UnboundedReceiver<Subscriber>,
    subscribers: Vec<Subscriber>,
}

/// One replication connection.
struct Stream {
    wal: Wal,
    deployments: Vec<Arc<Deployment>>,
    /// Every transaction before this has been passed on.
    reached: Lsn,
    confirmed: Lsn,
    heard: (u64, Instant),
}

impl Hub {
    pub fn new(shard: Arc<Shard>, holds: Arc<Holds>) -> (Self, HubHandle) {
        let (handle, arrivals) = mpsc::unbounded_channel();
        (
            Self {
                shard,
                holds,
                arrivals,
                subscribers: Vec::new(),
            },
            HubHandle(handle),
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
            match tokio::time::timeout(Duration::from_secs(2), self.arrivals.recv()).await {
                Ok(Some(subscriber)) => self.subscribers.push(subscriber),
                Ok(None) => return,
                // A source that is away shows in the workers' own reviews.
                Err(_) => drop(release(&self.shard, &self.holds, 0).await),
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
            .map(|subscriber| subscriber.from)
            .min()
    }

    /// Streams until the subscribers need the stream to start somewhere else, or not at all.
    async fn stream(&mut self) -> Result<()> {
        let confirmed = release(&self.shard, &self.holds, WORTH_SKIPPING).await?;
        let confirmed =
            confirmed.ok_or_else(|| Error::transient("the replication slot is gone"))?;
        // Postgres would start later without a word.
        self.fail(
            |subscriber| subscriber.from < confirmed,
            &Error::transient("the slot has moved past the sink"),
        );
        let Some(from) = self.earliest() else {
            return Ok(());
        };
        let deployments: Vec<_> = self
            .subscribers
            .iter()
            .flat_map(|s| s.deployments.iter().cloned())
            .collect();
        let wal = Wal::start(&self.shard, from, Decoder::new(deployments.clone())).await?;
        // Now that the slot is ours, no one can have replaced it since it was looked at.
        if self
            .shard
            .link()
            .promptly(self.shard.slot())
            .await?
            .is_none_or(|slot| slot.confirmed > from)
        {
            return Err(Error::transient("the replication slot was replaced"));
        }
        let mut stream = Stream {
            wal,
            deployments,
            reached: from,
            confirmed,
            heard: (0, Instant::now()),
        };
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    self.tick(&mut stream).await?;
                    if self.earliest().is_none_or(|from| from.since(stream.reached) > WORTH_SKIPPING) {
                        return Ok(());
                    }
                }
                arrival = self.arrivals.recv() => {
                    let Some(subscriber) = arrival else {
                        self.subscribers.clear();
                        return self.tick(&mut stream).await;
                    };
                    let decoded = |wanted: &Arc<Deployment>| stream.deployments.iter().any(|d| d.key == wanted.key);
                    let fits = subscriber.from >= stream.reached && subscriber.deployments.iter().all(decoded);
                    self.subscribers.push(subscriber);
                    if !fits {
                        return Ok(());
                    }
                }
                event = stream.wal.next() => match event? {
                    WalEvent::Transaction(transaction) => self.pass_on(transaction, &mut stream).await?,
                    WalEvent::Keepalive { reached, wants_reply } => {
                        stream.reached = stream.reached.max(reached.unwrap_or_default());
                        if wants_reply {
                            stream.wal.reply(stream.reached, None, false).await?;
                        }
                    }
                },
            }
        }
    }

    async fn tick(&mut self, stream: &mut Stream) -> Result<()> {
        self.subscribers.retain_mut(|subscriber| {
            if subscriber.from >= stream.reached {
                return !subscriber.queue.is_closed();
            }
            subscriber.from = stream.reached;
            // These take room too, or a stalled sink's queue would grow without end.
            match subscriber
                .room
                .clone()
                .try_acquire_many_owned(size_of::<Delivery>() as u32)
            {
                Ok(permit) => subscriber
                    .queue
                    .send(Delivery::Reached(stream.reached, permit))
                    .is_ok(),
                Err(_) => true,
            }
        });
        if stream.heard.0 != stream.wal.messages() {
            stream.heard = (stream.wal.messages(), Instant::now());
        } else if stream.heard.1.elapsed() > SILENCE {
            return Err(Error::transient(
                "the replication connection has gone silent",
            ));
        }
        stream.confirmed =
            self.holds
                .releasable(&self.shard.name, stream.confirmed, stream.reached);
        stream
            .wal
            .reply(stream.reached, Some(stream.confirmed), true)
            .await
    }

    async fn pass_on(&mut self, transaction: Transaction, stream: &mut Stream) -> Result<()> {
        let (transaction, mut index) = (Arc::new(transaction), 0);
        let share = transaction.size().min(QUEUE_BYTES) as u32;
        let idle = |subscriber: &Subscriber| subscriber.room.available_permits() == QUEUE_BYTES;
        let starving = self.subscribers.iter().any(idle);
        while let Some(subscriber) = self.subscribers.get_mut(index) {
            if idle(subscriber) {
                subscriber.held_up = Duration::ZERO;
            }
            let concerns = |d: &Arc<Deployment>| {
                transaction
                    .deployments
                    .iter()
                    .any(|step| step.deployment == d.key.id)
            };
            if transaction.commit >= subscriber.from && subscriber.deployments.iter().any(concerns)
            {
                let started = Instant::now();
                let permit = loop {
                    match tokio::time::timeout(
                        TICK,
                        subscriber.room.clone().acquire_many_owned(share),
                    )
                    .await
                    {
                        Err(_)
                            if started.elapsed()
                                < if starving {
                                    PATIENCE_SHARED
                                } else {
                                    PATIENCE_ALONE
                                } =>
                        {
                            stream.wal.reply(stream.reached, None, false).await?
                        }
                        waited => break waited.ok().and_then(Result::ok),
                    }
                };
                if starving {
                    subscriber.held_up += started.elapsed();
                }
                let permit = permit.filter(|_| subscriber.held_up < PATIENCE_SHARED);
                let delivery =
                    permit.map(|permit| Delivery::Transaction(transaction.clone(), permit));
                if delivery.is_none_or(|delivery| subscriber.queue.send(delivery).is_err()) {
                    self.subscribers.remove(index);
                    continue;
                }
                subscriber.from = transaction.end;
            }
            index += 1;
        }
        stream.reached = stream.reached.max(transaction.end);
        Ok(())
    }
}

/// Advances a slot that no stream is using, if it can go further than `at_least`. Returns where it
/// is, if it exists.
pub async fn release(shard: &Shard, holds: &Holds, at_least: u64) -> Result<Option<Lsn>> {
    let Some((slot, end)) = shard.slot_and_log_end().await? else {
        return Ok(None);
    };
    let floor = holds.releasable(&shard.name, slot.confirmed, end);
    if !slot.usable || floor.since(slot.confirmed) <= at_least {
        return Ok(slot.usable.then_some(slot.confirmed));
    }
    shard.advance_slot(floor).await?;
    Ok(Some(floor))
}

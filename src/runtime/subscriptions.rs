//! Keeps a worker subscribed to just the log that its engine expects next.

use std::collections::BTreeMap;
use std::task::{Context, Poll, Waker};

use tokio::sync::mpsc;

use super::wal_reader::{Delivery, WORTH_SKIPPING, WalReaderHandle};
use crate::engine::{Event, WalRequest};

/// By shard.
pub type WalReaders = BTreeMap<String, WalReaderHandle>;

pub struct Subscriptions {
    readers: WalReaders,
    open: Vec<Subscription>,
}

struct Subscription {
    shard: String,
    /// Its `from` is where the next delivery starts.
    request: WalRequest,
    deliveries: mpsc::UnboundedReceiver<Delivery>,
}

impl Subscriptions {
    pub fn new(readers: WalReaders) -> Self {
        Self {
            readers,
            open: Vec::new(),
        }
    }

    pub fn update(&mut self, wanted: &BTreeMap<String, WalRequest>) {
        self.open.retain(|Subscription { shard, request, .. }| {
            wanted.get(shard).is_some_and(|wanted| {
                wanted.is_within(&request.deployments, request.from)
                    && wanted.from.since(request.from) <= WORTH_SKIPPING
            })
        });
        for (shard, request) in wanted {
            if let Some(reader) = self.readers.get(shard)
                && self.open.iter().all(|open| open.shard != *shard)
            {
                let (shard, request, deliveries) = (
                    shard.clone(),
                    request.clone(),
                    reader.subscribe(request.clone()),
                );
                self.open.push(Subscription {
                    shard,
                    request,
                    deliveries,
                });
            }
        }
    }

    pub fn try_next(&mut self) -> Option<Event> {
        match self.poll_next(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => Some(event),
            Poll::Pending => None,
        }
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        // Taking turns keeps a busy shard from starving the others.
        let first = self.open.len().min(1);
        self.open.rotate_left(first);
        for (index, open) in self.open.iter_mut().enumerate() {
            let Poll::Ready(delivery) = open.deliveries.poll_recv(context) else {
                continue;
            };
            let shard = open.shard.clone();
            return Poll::Ready(match delivery {
                Some(Delivery::Wal {
                    transaction,
                    reached,
                    ..
                }) => {
                    open.request.from = reached;
                    Event::Wal {
                        shard,
                        transaction,
                        reached,
                    }
                }
                Some(Delivery::Failed(error)) => {
                    self.open.remove(index);
                    Event::WalFailed { shard, error }
                }
                // The reader has dropped a subscriber that was too slow. The next update makes another.
                None => {
                    self.open.remove(index);
                    Event::Continue
                }
            });
        }
        Poll::Pending
    }
}

//! What a query's store holds: which table has each input, and how far each result has been written.

use serde::{Deserialize, Serialize};

use super::output::Output;
use crate::checkpoint::{Checkpoint, FeedRecord, Phase, StreamRecord};
use crate::model::{Error, FeedId, Result};
use crate::state::{Store, Table};

#[derive(Serialize, Deserialize)]
pub struct Catalog {
    /// One for each of the query's input feeds.
    pub inputs: Vec<InputTables>,
    pub outputs: Vec<Output>,
    /// The tables that are being emptied.
    pub garbage: Vec<Table>,
    next_table: Table,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InputTables {
    /// The one whose rows the operators have.
    pub live: Option<Loaded>,
    /// The one that is to replace it.
    pub staged: Option<Loaded>,
    /// Whether the live one's copy has ended.
    pub is_copied: bool,
    /// Whether the live one has held a state that the source had.
    pub is_exact: bool,
}

/// The table of one load of a feed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Loaded {
    pub feed: FeedId,
    pub epoch: u32,
    pub table: Table,
}

/// The stream that has this load of the feed.
pub fn stream_of<'a>(
    checkpoint: &'a Checkpoint,
    feed: &FeedId,
    epoch: u32,
) -> Option<&'a StreamRecord> {
    let mut streams = checkpoint.streams.iter();
    streams.find(|stream| {
        stream
            .feeds
            .iter()
            .any(|it| it.epoch == epoch && it.id == *feed)
    })
}

impl Catalog {
    pub fn read(store: &mut Store, inputs: usize, first_free: Table) -> Result<Self> {
        match store.get(&Table::CATALOG.key(&[]))? {
            Some(json) => serde_json::from_slice(&json).map_err(unreadable),
            None => Ok(Self {
                inputs: vec![InputTables::default(); inputs],
                outputs: Vec::new(),
                garbage: Vec::new(),
                next_table: first_free,
            }),
        }
    }

    pub fn write(&self, store: &mut Store) -> Result<()> {
        let json = serde_json::to_vec(self).map_err(unreadable)?;
        store.put(&Table::CATALOG.key(&[]), Some(&json))
    }

    /// Whether it has this load of the feed.
    pub fn has(&self, feed: &FeedRecord) -> bool {
        let tables = self.inputs.iter();
        let inputs = tables.flat_map(|it| it.live.iter().chain(&it.staged));
        let outputs = self.outputs.iter().map(|it| (&it.feed, it.epoch));
        let mut loads = inputs.map(|it| (&it.feed, it.epoch)).chain(outputs);
        loads.any(|load| load == (&feed.id, feed.epoch))
    }

    pub fn new_table(&mut self) -> Table {
        self.next_table = self.next_table.plus(1);
        self.next_table
    }

    /// Notes the inputs that the checkpoint shows to be exact.
    pub fn note_exact(&mut self, checkpoint: &Checkpoint) {
        for input in self.inputs.iter_mut().filter(|input| !input.is_exact) {
            let live = input.live.as_ref();
            let stream = live.and_then(|live| stream_of(checkpoint, &live.feed, live.epoch));
            input.is_exact = stream.is_some_and(|stream| match stream.phase {
                Phase::Wait | Phase::Copy(_) => false,
                Phase::Replay { until, .. } => stream.position.chain_version() >= until,
                Phase::Serve => true,
            });
        }
    }

    pub fn drop_outputs(&mut self, is_dropped: impl Fn(&Output) -> bool) {
        let dropped = self.outputs.extract_if(.., |output| is_dropped(output));
        self.garbage
            .extend(dropped.filter_map(|output| output.backlog));
    }
}

/// For a step of a load that the state does not expect. Opening the state again mends that.
pub fn out_of_step() -> Error {
    Error::transient("a query's load is out of step")
}

fn unreadable(error: serde_json::Error) -> Error {
    Error::definite(format!("the state of a query cannot be read: {error}"))
        .remedy("remove the folder of --state-dir, which is then built again")
}

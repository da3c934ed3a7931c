//! Feeds the interpreter random histories, and folds its changes into two plain maps.

use std::collections::BTreeMap;

use fastrand::Rng;
use graphtap::interpret::{EntityChange, EntityDeltas, HeadMove, Version};
use graphtap::model::{Position, WalCursor};
use graphtap::spill::Sorter;

use crate::subgraph::{Subgraph, record};

/// Applies a change strictly: its `before` must be just what the reader holds.
fn fold<K: Ord>(
    rows: &mut BTreeMap<K, Version>,
    change: EntityChange,
    key: impl Fn(&Version) -> K,
) {
    let either = change
        .after
        .as_ref()
        .or(change.before.as_ref())
        .expect("a change has a version");
    let key = key(either);
    assert_eq!(rows.remove(&key), change.before);
    rows.extend(change.after.map(|after| (key, after)));
}

pub fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut subgraph = Subgraph::new(1, "note");
    subgraph.revert(0, &mut random);
    let mut position = Position {
        wal: WalCursor {
            head: subgraph.head.clone().unwrap(),
            reorgs: subgraph.reorgs,
            ..WalCursor::default()
        },
        ..Position::default()
    };
    let (mut latest, mut history) = (BTreeMap::new(), BTreeMap::new());
    for _ in 0..40 {
        let writes = subgraph.anything(true, &mut random);
        let store = if seed.is_multiple_of(50) {
            Sorter::with_memory(600)
        } else {
            Sorter::default()
        };
        let step = record(1, &writes, store);
        let held = position.wal.head.block;
        match step.head_move(&position) {
            HeadMove::Nothing => assert_eq!(step.events.iter().count(), 0),
            HeadMove::Forward(head) => position.wal.head = head,
            HeadMove::Revert { to, reorgs } => {
                (position.wal.head, position.wal.reorgs) = (to, reorgs)
            }
            HeadMove::Lost(oddity) => panic!("{oddity:?} in {writes:?}"),
        }
        let (mut steps, mut block) = (EntityDeltas::new(step.events.iter(), held), 0);
        while let Some(step) = steps.next_delta().unwrap() {
            assert!(
                std::mem::replace(&mut block, step.block) <= step.block,
                "steps come in block order"
            );
            assert_eq!(step.doubled(), None);
            if let Some(change) = step.latest() {
                fold(&mut latest, change, |version| {
                    (step.table, version.id().to_vec())
                });
            }
            for change in step.history() {
                fold(&mut history, change, |version| (step.table, version.vid));
            }
        }
        let all = subgraph.unpruned();
        let live = all.iter().filter(|row| row.upper.is_none());
        assert_eq!(Some(&position.wal.head), subgraph.head.as_ref());
        assert_eq!(
            latest,
            live.map(|row| ((row.table, row.id.to_string().into_bytes()), row.version()))
                .collect()
        );
        assert_eq!(
            history,
            all.iter()
                .map(|row| ((row.table, row.vid), row.version()))
                .collect()
        );
    }
}

//! A store beside a map, through random writes, commits and crashes.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{Commit, Database, Store, Table};

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

fn commit(sequence: usize) -> Commit {
    Commit {
        sequence: sequence as u64,
        tag: format!("tag {sequence}"),
    }
}

fn assert_holds(store: &mut Store, model: &Model, prefix: &[u8]) {
    let mut found: Vec<(Vec<u8>, Vec<u8>)> = Vec::new();
    while let page @ [_, ..] = &store
        .scan(prefix, found.last().map(|it| &it.0[..]), 3)
        .unwrap()[..]
    {
        found.extend(
            page.iter()
                .map(|(key, value)| (key.clone(), value.to_vec())),
        );
    }
    let mut expected = model.clone();
    expected.retain(|key, _| key.starts_with(prefix));
    assert!(found == Vec::from_iter(expected));
}

#[test]
fn a_store_goes_back_to_any_commit_that_is_not_released() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
    let open =
        |at: &Commit| Store::open(&Database::open(folder.path()).unwrap(), "test", at).unwrap();
    let (mut store, mut model) = (open(&commit(0)), Model::new());
    store.commit(commit(0)).unwrap();
    let (mut commits, mut released) = (vec![Model::new()], 0);
    for step in 0..600 {
        let (digest, rest) = ([rng.u8(..4); 16], [rng.u8(..6)]);
        let (prefix, key) = match rng.bool() {
            true => (Table::FIRST.key(&[]), Table::FIRST.key(&[&digest])),
            false => (
                Table::FIRST.plus(1).key(&[&digest]),
                Table::FIRST.plus(1).key(&[&digest, &rest]),
            ),
        };
        match rng.usize(..40) {
            0..20 => {
                // A few are large enough to be written as a table.
                let value = vec![
                    rng.u8(..);
                    if step % 97 == 0 {
                        5 << 20
                    } else {
                        rng.usize(..40)
                    }
                ];
                store.put(&key, Some(&value)).unwrap();
                model.insert(key.clone(), value);
            }
            20..28 => {
                store.put(&key, None).unwrap();
                model.remove(&key);
            }
            28..33 => assert_holds(&mut store, &model, &prefix),
            33..38 => {
                store.commit(commit(commits.len())).unwrap();
                commits.push(model.clone());
                if rng.usize(..3) == 0 {
                    store.release();
                    released = commits.len() - 1;
                }
            }
            38 => {
                drop(store);
                commits.truncate(rng.usize(released..commits.len()) + 1);
                (store, model) = (
                    open(&commit(commits.len() - 1)),
                    commits[commits.len() - 1].clone(),
                );
            }
            _ => {}
        }
        assert!(
            store.get(&key).unwrap().as_deref() == model.get(&key).map(Vec::as_slice),
            "step {step}"
        );
    }
    drop(store);
    assert_holds(
        &mut open(&commit(commits.len())),
        &Model::new(),
        &Table::FIRST.key(&[]),
    );
}

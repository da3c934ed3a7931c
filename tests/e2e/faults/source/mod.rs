//! The source as operators have it, and as they change it.

mod altered;
mod far;
mod harm;
mod identity;
mod pruning;

use crate::positions::{BOTH, ends_exact, started};
use crate::support::*;

fn accounts(w: &World) -> Tap {
    w.tap(&mirror(BOTH, BOTH))
}

fn save(subgraph: &Imitation, times: usize) {
    (0..times).for_each(|_| _ = subgraph.block(&[set("account", "a")]));
}

/// Changes a setting of the whole server, and waits until it has taken effect.
fn alter_system(db: &Db, setting: &str, value: &str) {
    db.run(&format!("alter system set {setting} = {}", literal(value)));
    db.run("select pg_reload_conf()");
    eventually("the setting applies", || {
        db.value(&format!("show {setting}")) == value
    });
}

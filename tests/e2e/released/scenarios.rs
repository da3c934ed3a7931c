//! The subgraphs of each scenario, and what they do after the upgrade. The recording took the
//! released binary through the same steps, so its events are the ones to expect.

use super::servers::Servers;
use crate::support::*;

fn layout() -> Layout {
    Layout::custom(
        "type Account @entity(immutable: false) { id: ID!, name: String!, balance: BigInt! } \
         type Transfer @entity(immutable: true) { id: Bytes!, amount: BigInt! }",
        "create table sgdN.account (vid int8 primary key, block_range int4range not null,
           id text not null, name text not null, balance numeric not null);
         create table sgdN.transfer (vid int8 primary key, block$ int4 not null,
           id bytea not null, amount numeric not null)",
    )
}

pub fn account(id: &str, name: &str, balance: i32) -> Write {
    let write = set("account", id).with("name", name);
    write.with("balance", balance)
}

pub fn transfer(number: u8) -> Write {
    set("transfer", &format!("\\x{number:02x}")).with("amount", number)
}

/// Every feed is loaded and follows the log.
pub struct Serving {
    pub servers: Servers,
    pub other: Imitation,
}

impl Serving {
    pub fn deploy() -> Self {
        let servers = Servers::start("serving", layout());
        let other = Imitation::deploy_with(&servers.world.source, "other", layout());
        Self { servers, other }
    }

    /// Begins with the revert of a block that was delivered before the upgrade.
    pub fn go_on(&mut self) {
        let demo = self.servers.world.subgraph.clone();
        demo.revert(1);
        demo.block(&[account("a", "Anna", 70), transfer(7)]);
        demo.block(&[account("f", "Fay", 5), remove("account", "b")]);
        self.other.block(&[account("a", "Amy", 4)]);
        self.servers.run_once();
        demo.block(&[account("f", "Fay", 50), transfer(8)]);
        demo.block(&[account("a", "Anna", 1)]);
        self.servers.run_once();
    }
}

/// Every kind of sink is in the middle of a table. Postgres has also staged a pending version, and
/// waits for a subgraph's first block.
pub struct Loading {
    pub servers: Servers,
    pub other: Imitation,
    pub pending: Imitation,
    pub empty: Imitation,
}

impl Loading {
    pub fn deploy() -> Self {
        let servers = Servers::start("loading", layout());
        let source = &servers.world.source;
        Self {
            other: Imitation::deploy_with(source, "other", layout()),
            pending: Imitation::deploy_pending(source, "other", layout()),
            empty: Imitation::deploy_with(source, "empty", layout()),
            servers,
        }
    }

    /// Changes a row that the load has read, and rows that it has not.
    pub fn go_on(&mut self) {
        let demo = self.servers.world.subgraph.clone();
        demo.block(&[
            account("a", "Anna", 70),
            account("k", "Kim", 71),
            remove("account", "l"),
        ]);
        self.pending.block(&[account("b", "Bob", 9)]);
        self.pending.promote();
        self.empty.block(&[account("a", "First", 1)]);
        self.servers.run_once();
        demo.revert(1);
        demo.block(&[account("m", "Max", 72), transfer(9)]);
        self.servers.run_once();
    }
}

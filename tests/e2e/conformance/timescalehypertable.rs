//! On a table that Postgres partitions, since no TimescaleDB is packaged. Its "time" is the balance,
//! so every update moves a row.

use super::Subject;
use crate::support::*;

struct Table(Db, Proxy);

impl Subject for Table {
    const COMMIT: &str = "; commit";

    fn start(world: &World) -> Self {
        world.sink.run(
            "create table account (vid bigint, block_range text, id text, name text, balance numeric, tier text,
                                   primary key (id, balance)) partition by hash (balance);
             create table even partition of account for values with (modulus 2, remainder 0);
             create table odd partition of account for values with (modulus 2, remainder 1)",
        );
        Self(world.sink.clone(), Proxy::to(world.postgres.port))
    }

    fn proxy(&self) -> &Proxy {
        &self.1
    }

    fn keys(&self) -> String {
        "type: timescalehypertable, schema: public, table: account, secret_name: SUBJECT, \
         timestamp_column: balance, primary_key: id, schema_override: {balance: numeric}"
            .into()
    }

    fn secret(&self) -> String {
        self.0.url_via(&self.1)
    }

    fn accounts(&self) -> Vec<String> {
        self.0.column("select id || ' ' || balance from account")
    }
}

conformance!(Table);

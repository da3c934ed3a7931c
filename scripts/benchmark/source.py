"""A database with graph-node's own tables, filled by bulk SQL in its pattern."""

import itertools
import re
import string
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .lab import Database, Failure, Lab, Postgres
from .shapes import FIXTURES, POOL, Shape

# Indexes that only graph-node's GraphQL queries use. Most of its write time goes into them.
QUERY_INDEX = re.compile(r"INDEX attr_\d+_[1-9]|USING gist")

REGISTER = """
    insert into deployment_schemas (id, subgraph, name, version, shard, network, active)
    values ({id}, 'QmBench{id}', 'sgd{id}', 1, 'primary', 'devnet', true);
    insert into subgraphs.subgraph values ('s{id}', 'bench{id}', 'v{id}', null, 0, {id}, '[0,)');
    insert into subgraphs.subgraph_version values ('v{id}', 's{id}', 'QmBench{id}', 0, {id}, '[0,)');
    insert into subgraphs.head (id, entity_count) values ({id}, 0);
    insert into subgraphs.deployment (id, subgraph, health, failed) values ({id}, 'QmBench{id}', 'healthy', false);
    insert into subgraphs.subgraph_manifest (id, spec_version, schema) values ({id}, '1.3.0', $${schema}$$)
"""


def digest(database: Database, shape: Shape, table: str, where: str = "true") -> tuple[object, ...]:
    """Equal for tables with equal rows."""
    columns = ", ".join(["vid", "block_range::text", *shape.columns])
    return database.row(f"select count(*), sum(hash_record_extended(row({columns}), 0)) from {table} where {where}")


@dataclass(frozen=True)
class Layout:
    entities: int
    """In each table."""
    deployments: int = 1
    tables: int = 1
    """In each deployment."""
    all_indexes: bool = True
    first_table: int | None = None
    """Its entities, if it has more than the others."""
    idle: int = 0
    """How many of the deployments get no blocks."""
    shape: Shape = POOL

    def rows(self, table: str) -> int:
        return self.first_table if self.first_table and table == "pool" else self.entities

    def table_names(self) -> list[str]:
        suffixes = map("".join, itertools.product(string.ascii_lowercase, repeat=2))
        return ["pool"] + [f"pool_{suffix}" for suffix in itertools.islice(suffixes, self.tables - 1)]

    def all_tables(self) -> list[str]:
        return [f"sgd{n}.{table}" for n in range(1, self.deployments + 1) for table in self.table_names()]


class Source:
    """Its own server, so that no contender reads another's log."""

    def __init__(self, lab: Lab, layout: Layout, *settings: str) -> None:
        self.layout = layout
        self.server = Postgres(lab, *settings)
        self.database = self.server.database("graph")
        self.head = (layout.rows("pool") + 999) // 1000
        self.first_update = self.head + 1
        self.doomed_rows = self.reverted_rows = 0
        """Of a block that the sinks have and the backlog undoes; and of those that came and went in it."""
        self.digests: dict[tuple[str, str], tuple[object, ...]] = {}

    def create_catalog(self) -> None:
        run = self.database.run
        run("set synchronous_commit = off; set maintenance_work_mem = '1GB'")
        run((FIXTURES / "metadata.sql").read_text())
        run(Path(__file__).with_name("writes.sql").read_text())
        run("insert into chains values (1, 'devnet', '1', '00', 'primary', 'chain1')")
        run("insert into ethereum_networks values ('devnet', '00', %s, '1', '00', 'chain1')", self.head)

    def fill(self, vacuum: bool = True) -> None:
        run, shape = self.database.run, self.layout.shape
        self.create_catalog()
        run(shape.row_function)
        create, *indexes = (sql for sql in shape.statements if self.layout.all_indexes or not QUERY_INDEX.search(sql))
        tables = self.layout.table_names()
        schema = "".join(f"type {table.title().replace('_', '')} {shape.fields}}}\n" for table in tables)
        for deployment in range(1, self.layout.deployments + 1):
            run(f"create schema sgd{deployment}")
            run(REGISTER.format(id=deployment, schema=schema))
            for table in tables:
                fill = f"call bench.create_entities('sgdN.pool', {self.layout.rows(table)})"
                # An index that is built over rows summarises them, as a vacuum does.
                for statement in (create, fill, *indexes) if vacuum else (create, *indexes, fill):
                    run(statement.replace("sgdN", f"sgd{deployment}").replace("pool", table))
            run(f"call bench.move_head({deployment}, {self.head})")
        run("vacuum analyze" if vacuum else "analyze")

    def block_sql(self, per_block: int, block: str) -> Iterable[str]:
        """One transaction for each deployment, without its COMMIT."""
        run = f"{self.layout.entities}, {self.first_update}, {per_block}, {block}"
        for n in range(1, self.layout.deployments - self.layout.idle + 1):
            updates = (f"call bench.update_entities('sgd{n}.{table}', {run});" for table in self.layout.table_names())
            yield f"{''.join(updates)} call bench.move_head({n}, {block});"

    def moved_to(self, block: int) -> None:
        self.head = block
        self.digests.clear()

    def write_doomed_block(self, per_block: int) -> None:
        """The backlog reverts it."""
        self.database.run(f"call bench.write_doomed_block({self.head + 1}, {per_block})")
        self.doomed_rows = per_block

    def write_backlog(self, updates: int, per_block: int, reorg_every: int | None = None) -> None:
        """So many updates to each table. The last reorg is two blocks from the end."""
        self.settle()
        if self.doomed_rows:
            self.database.run(f"call bench.revert_block({self.head + 1})")
        last = self.head + updates // per_block
        body = "".join(f"{sql} commit;" for sql in self.block_sql(per_block, "block"))
        if reorg_every:
            reorg = f"call bench.write_doomed_block(block, {per_block}); commit; call bench.revert_block(block); commit;"
            body = f"if mod({last} - block, {reorg_every}) = 2 then {reorg} end if; {body}"
            self.reverted_rows = per_block * len(range(last - 2, self.head, -reorg_every))
        self.database.run(f"do $$ begin for block in {self.head + 1}..{last} loop {body} end loop; end $$")
        self.database.run("analyze")
        self.moved_to(last)
        self.settle()

    def settle(self) -> None:
        self.database.run("checkpoint")

    def updates(self) -> int:
        return int(self.database.value("select count(*) from sgd1.pool where vid >= %s", self.first_update << 32))

    def expect_table(self, table: str, where: str, found: tuple[object, ...]) -> None:
        if (table, where) not in self.digests:
            self.digests[table, where] = digest(self.database, self.layout.shape, table, where)
        if found != self.digests[table, where]:
            raise Failure(f"the copy of {table} is wrong: {found} in place of {self.digests[table, where]}")

    def expect_updates(self, rows: Iterable[tuple[int | str, int | str]]) -> None:
        """Takes each delivered row's vid and fee_growth. Every update must be among them, once."""
        first = self.first_update << 32
        count = vids = values = 0
        for vid, value in rows:
            if int(vid) >= first:
                count, vids, values = count + 1, vids + int(vid), values + int(value)
        sql = "select count(*), sum(vid), sum(fee_growth) from sgd1.pool where vid >= %s"
        expected = self.database.row(sql, first)
        if (count, vids, values) != expected:
            raise Failure(f"the delivered updates are wrong: {(count, vids, values)} in place of {expected}")

"""An exchange's subgraph, the queries that run on it, and graphtap running one of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .contenders import Graphtap
from .lab import Database, Failure, Lab
from .source import REGISTER, Layout, Source
from .targets import Tables, Target

SCHEMA = """
    type Token @entity(immutable: false) { id: ID!, symbol: String! }
    type Pool @entity(immutable: false) { id: ID!, token0: Token!, token1: Token! }
    type Stake @entity(immutable: false) { id: ID!, pool: Pool!, amount: BigInt! }
    type Swap @entity(immutable: true) { id: ID!, pool: Pool!, amount: BigInt!, calldata: Bytes }
"""


@dataclass(frozen=True)
class Query:
    name: str
    entities: tuple[str, ...]
    """The first is the one that changes."""
    key: str
    columns: str
    """With Flink's types."""
    sql: str
    """graphtap, Flink and Postgres all run this text."""

    @property
    def column_names(self) -> str:
        return ", ".join(column.split()[0] for column in self.columns.split(", "))

    def digest(self, database: Database, rows: str) -> tuple[object, ...]:
        return database.row(f"select count(*), sum(hash_record_extended(row({self.column_names}), 0)) from {rows} q")


PLAIN = Query(
    "plain", ("stake",), "id", "id STRING, pool STRING, amount DECIMAL(38)", "SELECT id, pool, amount FROM stake"
)
JOIN = Query(
    "join",
    ("swap", "pool", "token"),
    "id",
    "id STRING, amount DECIMAL(38), symbol_0 STRING, symbol_1 STRING",
    """SELECT s.id, s.amount, a.symbol AS symbol_0, b.symbol AS symbol_1 FROM swap s
       JOIN pool p ON p.id = s.pool JOIN token a ON a.id = p.token_0 JOIN token b ON b.id = p.token_1""",
)
QUERIES = [
    Query(
        "sum",
        ("stake",),
        "pool",
        "pool STRING, total DECIMAL(38)",
        "SELECT pool, SUM(amount) AS total FROM stake GROUP BY pool",
    ),
    Query(
        "max",
        ("stake",),
        "pool",
        "pool STRING, most DECIMAL(38)",
        "SELECT pool, MAX(amount) AS most FROM stake GROUP BY pool",
    ),
    JOIN,
    Query(
        "left-join",
        ("stake", "pool"),
        "token_0",
        "token_0 STRING, stakes BIGINT, total DECIMAL(38)",
        """SELECT p.token_0, COUNT(s.id) AS stakes, SUM(s.amount) AS total
           FROM pool p LEFT JOIN stake s ON s.pool = p.id GROUP BY p.token_0""",
    ),
    Query(
        "top-10",
        ("stake",),
        "pool, place",
        "pool STRING, place BIGINT, id STRING, amount DECIMAL(38)",
        """SELECT pool, place, id, amount FROM (
             SELECT pool, id, amount, ROW_NUMBER() OVER (PARTITION BY pool ORDER BY amount DESC) AS place FROM stake
           ) ranked WHERE place <= 10""",
    ),
]


class Exchange(Source):
    """200 tokens, 1,000 pools, and so many rows of the entity that changes: `stake` or `swap`."""

    def __init__(self, lab: Lab, entity: str, rows: int, calldata_bytes: int = 0) -> None:
        super().__init__(lab, Layout(rows))
        self.entity, self.calldata_bytes = entity, calldata_bytes

    def fill(self, vacuum: bool = True) -> None:
        run, rows = self.database.run, self.layout.entities
        self.create_catalog()
        run(Path(__file__).with_name("exchange.sql").read_text())
        run(REGISTER.format(id=1, schema=SCHEMA))
        swaps = f"add_swaps(1, 1000, 0, {rows}, {self.calldata_bytes})"
        run(f"call bench.{swaps if self.entity == 'swap' else f'add_stakes({rows})'}")
        run(f"call bench.move_head(1, {self.head})")
        run("vacuum analyze" if vacuum else "analyze")

    def block_sql(self, per_block: int, block: str) -> Iterable[str]:
        swaps = f"add_swaps({block}, {per_block}, 0, {per_block}, {self.calldata_bytes})"
        stakes = f"change_stakes({self.layout.entities}, {self.first_update}, {per_block}, {block})"
        yield f"call bench.{swaps if self.entity == 'swap' else stakes}; call bench.move_head(1, {block});"


class QueryPipeline(Graphtap):
    """One query into one sink, with default settings."""

    def __init__(self, label: str, source: Exchange, target: Target, query: Query) -> None:
        self.query = query
        super().__init__(label, source, target)
        self.state = self.lab.path("state")
        self.pipeline.env["GRAPHTAP_STATE_DIR"] = str(self.state)

    def definition(self) -> dict[str, object]:
        source = {"type": "subgraph_entity", "subgraphs": [{"name": "bench1"}]}
        table = {"table": "result"} if isinstance(self.target, Tables) else {}
        return {
            "sources": {entity: {"name": entity, **source} for entity in self.query.entities},
            "transforms": {"result": {"sql": self.query.sql, "primary_key": self.query.key}},
            "sinks": {"copy": {"from": "result", **self.target.sink(1), **table}},
        }

    def check(self) -> None:
        if isinstance(self.target, Tables):
            found = self.query.digest(self.target.database, "sgd1.result")
            expected = self.query.digest(self.source.database, f"({self.query.sql})")
            if found != expected:
                raise Failure(f"graphtap's {self.query.name} is wrong: {found} in place of {expected}")

"""The kinds of table that a source can have. Each is called `pool`."""

from dataclasses import dataclass
from typing import NamedTuple

from .lab import ROOT

FIXTURES = ROOT / "tests/e2e/support/fixtures"
SQL_TYPES = {"ID": "text", "String": "text", "Bytes": "bytea", "Int": "int4", "Int8": "int8", "Boolean": "bool"}
POOL_STATEMENTS = [line for line in (FIXTURES / "v1.sql").read_text().splitlines() if " sgdN.pool " in line]


@dataclass(frozen=True)
class Shape:
    name: str
    fields: str
    """In GraphQL."""
    columns: list[str]
    statements: list[str]
    """What creates `sgdN.pool`, and then its indexes."""
    row_function: str = ""
    """Replaces `bench.pool`."""


class Field(NamedTuple):
    name: str
    type: str
    value: str
    """SQL over `vid` and `entity`."""

    def column(self) -> str:
        return f"{self.name} {SQL_TYPES.get(self.type.strip('[]!'), 'numeric')}{'[]' * ('[' in self.type)}"


def shape(name: str, *fields: Field) -> Shape:
    """With graph-node's indexes on the vid, the id and the blocks."""
    columns = ", ".join(["vid int8", "block_range int4range", *(field.column() for field in fields)])
    values = ", ".join(field.value for field in fields)
    indexes = [line for line in POOL_STATEMENTS[1:] if " attr_" not in line or line.endswith("(id);")]
    return Shape(
        name,
        "{" + "".join(f"{field.name}: {field.type}\n" for field in fields),
        [field.name for field in fields],
        [f"create table sgdN.pool ({columns})", *indexes],
        f"""drop function bench.pool;
            create function bench.pool(vid int8, entity int8) returns table ({columns}) language sql immutable
            as $$ select vid, int4range((vid >> 32)::integer, null), {values} $$""",
    )


POOL = Shape(
    "pools",
    (FIXTURES / "v1.graphql").read_text().partition("type Pool ")[2].partition("}")[0],
    [column.split()[0] for column in POOL_STATEMENTS[0].partition("(")[2].split(",")[2:]],
    POOL_STATEMENTS,
)

MIXED = shape(
    "mixed rows",
    Field("id", "ID!", "'0x' || encode(bench.address(entity), 'hex') || '-' || (entity % 97)::text"),
    Field("owner", "Bytes!", "bench.address(-1 - entity % 5003)"),
    Field("label", "String!", "'Position ' || entity::text"),
    Field("memo", "String", "case when vid % 3 = 0 then md5(vid::text) end"),
    Field("active", "Boolean!", "vid % 5 > 0"),
    Field("nonce", "Int!", "hashint8(vid)"),
    Field("updated", "Int8!", "1700000000 + (vid >> 32) * 12"),
    Field("shares", "BigInt!", "bench.number(vid, 1) * bench.number(vid, 2)"),
    Field("debt", "BigInt", "case when vid % 2 = 0 then bench.number(vid, 3) end"),
    Field("price", "BigDecimal!", "bench.big_decimal(vid, 4)"),
    Field("tags", "[String!]!", "(array['lending', 'stable', 'v3', 'boosted'])[1 : 1 + vid % 4]"),
    Field("tokens", "[Bytes!]!", "array[bench.address(-1 - entity % 499), bench.address(-1 - entity % 503)]"),
    Field("amounts", "[BigInt!]!", "array[bench.number(vid, 5), bench.number(vid, 6), bench.number(vid, 7)]"),
    Field("ticks", "[Int!]!", "array[hashint8(vid) % 887272, hashint8(-vid) % 887272]"),
)

NARROW = shape(
    "balances",
    Field("id", "Bytes!", "bench.address(entity) || bench.address(-1 - entity % 101)"),
    Field("holder", "Bytes!", "bench.address(entity)"),
    Field("amount", "BigInt!", "bench.number(vid, 1)"),
    Field("transfers", "Int!", "(vid % 1000)::int4"),
)

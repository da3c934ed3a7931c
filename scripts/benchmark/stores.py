"""MySQL, OpenSearch and a hypertable as targets, and the rate at which each takes rows that it already holds."""

import json
import subprocess
import time
from abc import abstractmethod
from collections.abc import Iterator

from .contenders import Contender, Cost
from .lab import ROOT, Failure, Lab, http, post
from .source import Source
from .targets import Tables, Target


class Store(Target):
    @abstractmethod
    def copy_over(self, other: "Store") -> None:
        """Has the server write its rows over those of another target, which have the same keys."""

    @abstractmethod
    def twin(self) -> "Store":
        """A target with the same rows and indexes."""


class MySql(Store):
    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.process = lab.mysql.process
        self.secret = f"mysql://{self.name}:secret@{lab.mysql.address}/{self.name}"
        self.run(
            f"create database {self.name}; create user {self.name} identified by 'secret';"
            f"grant all on *.* to {self.name};"
            # As the benchmark's Postgres has it.
            "set global innodb_buffer_pool_size = 1 << 30, global innodb_redo_log_capacity = 2 << 30"
        )

    def run(self, sql: str) -> list[str]:
        client = (ROOT / ".tools/mysql/bin/mysql", "--no-defaults", "-uroot", "-BN", "-S")
        done = subprocess.run(
            [*client, self.lab.folder / "mysql/socket", "-e", sql], capture_output=True, text=True, check=False
        )
        if done.returncode != 0:
            raise Failure(done.stderr)
        return done.stdout.splitlines()

    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "mysql", "schema": self.name, "table": "pool", "secret_name": "SINK"}

    def check(self, source: Source, where: str = "true") -> None:
        lines = self.run(f"select vid, fee_growth from {self.name}.pool")
        source.expect_updates(line.partition("\t")[::2] for line in lines)

    def twin(self) -> Store:
        twin = MySql(self.lab)
        self.run(f"create table {twin.name}.pool like {self.name}.pool")
        self.copy_over(twin)
        return twin

    def copy_over(self, other: Store) -> None:
        columns = [line.partition("\t")[0] for line in self.run(f"show columns from {self.name}.pool")]
        update = ", ".join(f"`{column}` = s.`{column}`" for column in columns)
        self.run(f"insert into {other.name}.pool select * from {self.name}.pool s on duplicate key update {update}")

    def discard(self) -> None:
        self.run(f"drop database {self.name}")


class OpenSearch(Store):
    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.process, self.secret = lab.opensearch.process, f"http://{lab.opensearch.address}"
        self.url = f"{self.secret}/{self.name}"

    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "opensearch", "index": self.name, "secret_name": "SINK"}

    def rows(self) -> Iterator[tuple[str, str]]:
        http(f"{self.url}/_refresh", method="POST")
        search: dict[str, object] = {"size": 10_000, "sort": ["_gs_gid"], "_source": ["vid", "fee_growth"]}
        while hits := post(f"{self.url}/_search", search)["hits"]["hits"]:
            yield from ((hit["_source"]["vid"], hit["_source"]["fee_growth"]) for hit in hits)
            search["search_after"] = hits[-1]["sort"]

    def check(self, source: Source, where: str = "true") -> None:
        source.expect_updates(self.rows())

    def twin(self) -> Store:
        twin = OpenSearch(self.lab)
        mappings = json.loads(http(f"{self.url}/_mapping"))[self.name]
        http(twin.url, json.dumps(mappings).encode(), method="PUT")
        self.copy_over(twin)
        return twin

    def copy_over(self, other: Store) -> None:
        http(f"{self.url}/_refresh", method="POST")
        copy = {"source": {"index": self.name, "size": 5000}, "dest": {"index": other.name}}
        if failures := post(f"{self.secret}/_reindex?slices=2", copy)["failures"]:
            raise Failure(f"the reindex failed: {failures[0]}")

    def discard(self) -> None:
        http(self.url, method="DELETE")


class Hypertable(Tables, Store):
    """Four of Postgres's own partitions, by a column that an update does not change."""

    NUMBERS = "liquidity sqrt_price fee_growth tx_count token_0_price token_1_price volume_usd total_value_locked_usd"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.create("pool")

    def create(self, table: str) -> None:
        numbers = "".join(f"{name} numeric, " for name in self.NUMBERS.split())
        self.database.run(f"""
            create schema if not exists sgd1;
            create table sgd1.{table} (
                vid bigint, block_range text, id bytea, token_0 bytea, token_1 bytea, name text, fee_tier integer,
                tick integer, {numbers} _gs_chain text, _gs_gid text, primary key (id, fee_tier)
            ) partition by range (fee_tier)""")
        for low in range(0, 10_000, 2500):
            bounds = f"from ({low}) to ({low + 2500})"
            self.database.run(f"create table sgd1.{table}_{low} partition of sgd1.{table} for values {bounds}")

    def sink(self, deployment: int) -> dict[str, object]:
        keys = {"type": "timescalehypertable", "table": "pool", "timestamp_column": "fee_tier", "primary_key": "id"}
        return super().sink(deployment) | keys

    def twin(self) -> Store:
        self.create("twin")
        self.copy_over(self)
        return self

    def copy_over(self, other: Store) -> None:
        names = self.database.value("select array(select json_object_keys((select to_json(t) from sgd1.pool t limit 1)))")
        update = ", ".join(f"{name} = excluded.{name}" for name in names)
        self.database.run(f"insert into sgd1.twin table sgd1.pool on conflict (id, fee_tier) do update set {update}")


class OwnBulkRate(Contender):
    """The server taking the same updates without graphtap, once graphtap has put them in `staged`."""

    def __init__(self, label: str, source: Source, staged: Store) -> None:
        self.staged, self.twin = staged, staged.twin()
        super().__init__(label, source, self.twin)

    def load(self) -> Cost:
        return Cost()

    def catch_up(self) -> Cost:
        start = time.perf_counter()
        self.staged.copy_over(self.twin)
        return Cost(time.perf_counter() - start)

    def discard(self) -> None:
        if self.twin is not self.staged:
            super().discard()

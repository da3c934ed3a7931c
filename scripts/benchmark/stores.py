"""MySQL and OpenSearch as targets, and the rate at which each takes rows that it already holds."""

import json
import subprocess
import time
from abc import abstractmethod
from collections.abc import Iterator

from .contenders import Contender, Cost, Graphtap
from .lab import ROOT, Failure, Lab, http, post
from .source import Source
from .targets import Target


class Store(Target):
    @abstractmethod
    def copy_over(self, other: Target) -> None:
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
            f"grant all on *.* to {self.name}"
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

    def copy_over(self, other: Target) -> None:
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

    def copy_over(self, other: Target) -> None:
        http(f"{self.url}/_refresh", method="POST")
        copy = {"source": {"index": self.name, "size": 5000}, "dest": {"index": other.name}}
        if failures := post(f"{self.secret}/_reindex?slices=2", copy)["failures"]:
            raise Failure(f"the reindex failed: {failures[0]}")

    def discard(self) -> None:
        http(self.url, method="DELETE")


class OwnBulkRate(Contender):
    """The server upserting the updated rows from a table of its own, with no client."""

    def __init__(self, label: str, source: Source, staged: Store) -> None:
        super().__init__(label, source, staged)
        self.staged, self.feeder = staged, Graphtap(label, source, staged)

    def load(self) -> Cost:
        self.feeder.load()
        self.target = self.staged.twin()
        return Cost()

    def prepare(self) -> None:
        self.feeder.catch_up()

    def catch_up(self) -> Cost:
        start = time.perf_counter()
        self.staged.copy_over(self.target)
        return Cost(time.perf_counter() - start)

    def discard(self) -> None:
        self.staged.discard()
        self.target.discard()

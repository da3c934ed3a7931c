"""graphtap and its peers. Each run has its own slot and target, so one backlog serves them all."""

import json
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from .lab import Failure, Lab, Process, background, http, post, wait_for
from .source import Source
from .targets import Blackhole, Tables, Target, Topic


@dataclass
class Cost:
    seconds: float = 0
    cpu_seconds: float | None = None
    megabytes: float | None = None
    seconds_to_exit: float | None = None


class Contender(ABC):
    def __init__(self, label: str, source: Source, target: Target) -> None:
        self.label, self.source, self.target = label, source, target
        self.lab, self.name = target.lab, target.name

    @abstractmethod
    def load(self) -> Cost:
        """Copies what the source holds, and stops."""

    @abstractmethod
    def catch_up(self) -> Cost:
        """Delivers what was written since, and stops."""

    def prepare(self) -> None:
        """Does what comes before a measurement, and is no part of it."""

    def streaming(self) -> AbstractContextManager[Cost]:
        """Follows the source meanwhile. The cost is filled in at the end."""
        raise NotImplementedError

    def check(self) -> None:
        self.target.check(self.source)

    def discard(self) -> None:
        self.target.discard()

    def slot_is_streaming(self) -> bool:
        sql = "select exists (select from pg_stat_replication where state in ('catchup', 'streaming'))"
        return bool(self.source.database.value(sql))


class Pipeline:
    """A pipeline file, and the graphtap processes that run it."""

    def __init__(self, target: Target, source_url: str, definition: Mapping[str, object]) -> None:
        self.lab = target.lab
        self.file = self.lab.folder / f"{target.name}.yaml"
        self.file.write_text(json.dumps(definition))
        self.usage = self.file.with_suffix(".usage")
        self.env = {"GRAPHTAP_SOURCE": source_url, "SINK": target.secret}

    def run(self, command: str, *options: str) -> Cost:
        timed = ("/usr/bin/time", "-o", self.usage, "-f", "%U %S %M")
        start = time.perf_counter()
        process = self.lab.start("graphtap", *timed, self.lab.binary, command, self.file, *options, env=self.env)
        if process.child.wait() != 0:
            raise process.failure()
        seconds = time.perf_counter() - start
        user, system, kibibytes = map(float, self.usage.read_text().split())
        return Cost(seconds, user + system, kibibytes * 1024 / 1e6)

    @contextmanager
    def running(self) -> Iterator[Process]:
        process = self.lab.start("graphtap", self.lab.binary, "run", self.file, env=self.env)
        yield process
        process.stop(signal.SIGTERM)
        if process.child.returncode != 0:
            raise process.failure()


class Graphtap(Contender):
    """With default settings."""

    def __init__(
        self,
        label: str,
        source: Source,
        target: Target,
        where: str | None = None,
        url: str = "",
        keys: Mapping[str, object] | None = None,
    ) -> None:
        """`keys` are its sources'."""
        super().__init__(label, source, target)
        self.where, self.keys = where, keys or {}
        self.pipeline = Pipeline(target, url or source.database.url, self.definition())

    def definition(self) -> dict[str, object]:
        source, target, where = self.source, self.target, self.where
        deployments = range(1, source.layout.deployments + 1)
        entity = "*" if source.layout.tables > 1 else "pool"
        sources = {
            f"pools{n}": {"type": "subgraph_entity", "name": entity, "subgraphs": [{"name": f"bench{n}"}], **self.keys}
            for n in deployments
        }
        transforms: dict[str, object] = {
            f"some{n}": {"sql": f"select * from pools{n} where {where}", "primary_key": "id"}
            for n in deployments
            if where
        }
        sinks = {f"copy{n}": {"from": f"some{n}" if where else f"pools{n}", **target.sink(n)} for n in deployments}
        if target.handler:
            transforms["handled"], sinks["copy1"]["from"] = {"from": "pools1", **target.handler}, "handled"
        return {"sources": sources, "transforms": transforms, "sinks": sinks}

    def load(self) -> Cost:
        return self.pipeline.run("run", "--once")

    def catch_up(self) -> Cost:
        return self.load()

    @contextmanager
    def streaming(self) -> Iterator[Cost]:
        cost = Cost()
        with self.pipeline.running() as process:
            wait_for("graphtap to stream", lambda: process.alive() and self.slot_is_streaming())
            yield cost
            cost.megabytes = process.peak_megabytes()

    def check(self) -> None:
        self.target.check(self.source, self.where or "true")


class GraphtapUntilVisible(Graphtap):
    """Like its peers', its backlog is timed until a reader of the sink can see all of it."""

    def catch_up(self) -> Cost:
        with self.target.awaiting_backlog(self.source) as has_arrived:
            start, run = time.perf_counter(), background(self.load)
            wait_for("graphtap to catch up", lambda: run.done() or has_arrived())
            seconds = time.perf_counter() - start
        whole = run.result()
        return replace(whole, seconds=seconds, seconds_to_exit=whole.seconds)


def publish(source: Source) -> None:
    if not source.database.value("select exists (select from pg_publication where pubname = 'peers')"):
        source.database.run(f"create publication peers for table {', '.join(source.layout.all_tables())}, subgraphs.head")


def create_slot(source: Source, name: str) -> None:
    publish(source)
    source.database.run("select pg_create_logical_replication_slot(%s, 'pgoutput')", name)


class BuiltIn(Contender):
    """Postgres's logical replication, in binary, into a table whose only index is its vid key."""

    def __init__(self, label: str, source: Source, lab: Lab, url: str = "") -> None:
        self.url = url or source.database.url
        self.tables = Tables(lab, progress="subgraphs.head", history=True)
        super().__init__(label, source, self.tables)
        self.database = self.tables.database
        publish(source)
        columns = """select string_agg(format('%%I %%s', attname, atttypid::regtype), ', ' order by attnum)
                     from pg_attribute where attrelid = %s::regclass and attnum > 0"""
        for table, key in {**dict.fromkeys(source.layout.all_tables(), "vid"), "subgraphs.head": "id"}.items():
            self.database.run(f"create schema if not exists {table.partition('.')[0]}")
            self.database.run(f"create table {table} ({source.database.value(columns, table)}, primary key ({key}))")

    def wait_for_states(self, states: str) -> None:
        sql = "select bool_and(strpos(%s, srsubstate::text) > 0) from pg_subscription_rel"
        wait_for("the subscription's copy", lambda: self.database.value(sql, states))

    def pause(self) -> None:
        self.database.run(f"alter subscription {self.name} disable")
        wait_for("the subscription to stop", lambda: not self.slot_is_streaming())

    def load(self) -> Cost:
        start = time.perf_counter()
        subscription = f"{self.name} connection '{self.url}' publication peers"
        self.database.run(f"create subscription {subscription} with (binary = true)")
        self.wait_for_states("fsr")
        cost = Cost(time.perf_counter() - start)
        # A table becomes ready only when the log moves on.
        self.source.database.run("checkpoint")
        self.wait_for_states("r")
        self.pause()
        return cost

    def catch_up(self) -> Cost:
        with self.streaming():
            start = time.perf_counter()
            wait_for("the subscription to catch up", lambda: self.tables.block() == self.source.head)
            return Cost(time.perf_counter() - start)

    @contextmanager
    def streaming(self) -> Iterator[Cost]:
        self.database.run(f"alter subscription {self.name} enable")
        wait_for("the subscription to start", self.slot_is_streaming)
        yield Cost()
        self.pause()

    def discard(self) -> None:
        self.database.run(f"drop subscription {self.name}")
        super().discard()


class Debezium(Contender):
    """On a worker that is already running, and timed from its first record."""

    SETTINGS: Mapping[str, object] = {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "publication.name": "peers",
        "publication.autocreate.mode": "disabled",
        "table.include.list": "sgd1.pool",
        "snapshot.mode": "no_data",
        "decimal.handling.mode": "string",
        "binary.handling.mode": "hex",
        "extended.headers.enabled": False,
        "producer.override.compression.type": "lz4",
        "producer.override.batch.size": 1 << 19,
        "max.batch.size": 8192,
        "max.queue.size": 32768,
    }
    FOR_THROUGHPUT: Mapping[str, object] = {"poll.interval.ms": 50, "producer.override.linger.ms": 50}
    FOR_LATENCY: Mapping[str, object] = {"poll.interval.ms": 5, "producer.override.linger.ms": 0}

    def __init__(self, label: str, source: Source, lab: Lab, tuning: Mapping[str, object] = FOR_THROUGHPUT) -> None:
        self.topic = Topic(lab, envelope=True)
        super().__init__(label, source, self.topic)
        self.tuning = tuning

    def load(self) -> Cost:
        """It starts from its slot, with no snapshot."""
        create_slot(self.source, self.name)
        return Cost()

    def has_started(self) -> bool:
        status = json.loads(http(f"http://{self.lab.connect.address}/connectors?expand=status"))
        for task in status.get(self.name, {}).get("status", {}).get("tasks", []):
            if task["state"] == "FAILED":
                raise Failure(f"Debezium failed:\n{task['trace']}")
        return self.slot_is_streaming()

    def catch_up(self) -> Cost:
        # An update is a close and an insert. Undoing it is a delete, its tombstone and a reopening.
        records = 2 * self.source.updates() + 5 * self.source.reverted_rows + 3 * self.source.doomed_rows
        with self.topic.consumer() as consumer, self.streaming() as cost:
            wait_for("Debezium's first record", lambda: self.has_started() and self.topic.end_offset(consumer))
            start, worker = time.perf_counter(), self.lab.connect.process
            cpu_before = worker.cpu_seconds()
            wait_for("Debezium to catch up", lambda: self.topic.end_offset(consumer) >= records, every=0.05)
            cost.seconds, cost.cpu_seconds = time.perf_counter() - start, worker.cpu_seconds() - cpu_before
        return cost

    @contextmanager
    def streaming(self) -> Iterator[Cost]:
        server = self.source.database.connection.info
        login = {
            "hostname": server.host,
            "port": server.port,
            "user": server.user,
            "password": server.password,
            "dbname": server.dbname,
        }
        config = {f"database.{key}": value for key, value in login.items()}
        config |= {"slot.name": self.name, "topic.prefix": self.name, **self.SETTINGS, **self.tuning}
        connectors, cost = f"http://{self.lab.connect.address}/connectors", Cost()
        post(connectors, {"name": self.name, "config": config})
        wait_for("Debezium to stream", self.has_started, every=0.05)
        yield cost
        cost.megabytes = self.lab.connect.process.peak_megabytes()
        http(f"{connectors}/{self.name}", method="DELETE")
        wait_for("Debezium to stop", lambda: not self.slot_is_streaming())


class Limit(Contender):
    """The server decoding the backlog with no client: no reader of the log can be faster."""

    def __init__(self, label: str, source: Source, lab: Lab) -> None:
        super().__init__(label, source, Blackhole(lab))
        self.inserts = 0

    def load(self) -> Cost:
        create_slot(self.source, self.name)
        return Cost()

    def catch_up(self) -> Cost:
        options = "'proto_version', '1', 'publication_names', 'peers', 'binary', 'true'"
        sql = f"select count(*) from pg_logical_slot_peek_binary_changes(%s, null, null, {options}) where get_byte(data, 0) = ascii('I')"
        self.source.database.run("set work_mem = '2GB'")
        start = time.perf_counter()
        self.inserts = self.source.database.value(sql, self.name)
        return Cost(time.perf_counter() - start)

    def check(self) -> None:
        if self.inserts != self.source.updates():
            raise Failure(f"the server decoded {self.inserts} inserts, which is not the backlog")

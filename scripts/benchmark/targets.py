"""Where a contender writes: how to name it in a pipeline, to check it, and to watch it."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import duckdb
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from .lab import Failure, Lab, Process, background, http, wait_for
from .source import Source, digest

Arrivals = dict[int, float]
"""When each block became visible."""


class Target(ABC):
    secret = ""
    process: Process | None = None
    """The server that takes the writes."""
    handler: dict[str, object] | None = None
    """The keys of a transform in front of the sink."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.name = lab.name("bench")

    @abstractmethod
    def sink(self, deployment: int) -> dict[str, object]:
        """The sink in a pipeline file."""

    @abstractmethod
    def check(self, source: Source, where: str = "true") -> None: ...

    def settle(self) -> None:
        """Ends the work that earlier runs have left the server."""

    def discard(self) -> None:
        """Frees its space."""

    def stalled(self, seconds: float) -> AbstractContextManager[None]:
        """From the first write on, holds up all writes for so long."""
        raise NotImplementedError

    def watch(self, per_block: int) -> AbstractContextManager[Callable[[int], Arrivals]]:
        """Gives a function that notes arrivals until that of the given block."""
        raise NotImplementedError

    def awaiting_backlog(self, source: Source) -> AbstractContextManager[Callable[[], bool]]:
        """Gives a function that says whether a reader can see all of graphtap's copy of it."""
        raise NotImplementedError


class Tables(Target):
    """A database in the sink's Postgres, whose tables are named as in the source."""

    def __init__(self, lab: Lab, progress: str = "graphtap.progress", history: bool = False) -> None:
        super().__init__(lab)
        self.process, self.database = lab.sink.process, lab.sink.database(self.name)
        self.secret, self.progress, self.history = self.database.url, progress, history

    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "postgres", "schema": f"sgd{deployment}", "table": "{entity}", "secret_name": "SINK"}

    def block(self, idle: int = 0) -> int | None:
        """The lowest, but for those of the idle deployments."""
        block: int | None = self.database.value(f"select block_number from {self.progress} order by 1 offset {idle}")
        return block

    @contextmanager
    def awaiting_backlog(self, source: Source) -> Iterator[Callable[[], bool]]:
        yield lambda: self.block() == source.head

    def check(self, source: Source, where: str = "true") -> None:
        if (block := self.block(source.layout.idle)) != source.head:
            raise Failure(f"the sink is at block {block}, and the source at {source.head}")
        rows = where if self.history else f"upper_inf(block_range) and {where}"
        for table in source.layout.all_tables():
            source.expect_table(table, rows, digest(self.database, source.layout.shape, table))

    def settle(self) -> None:
        self.database.run("checkpoint")

    def discard(self) -> None:
        self.database.close()
        self.lab.sink.admin.run(f"drop database {self.name} with (force)")

    @contextmanager
    def stalled(self, seconds: float) -> Iterator[None]:
        def release() -> None:
            blocked = "select exists (select from pg_locks where not granted)"
            wait_for("a blocked write", lambda: self.database.value(blocked))
            time.sleep(seconds)
            holder.close()

        holder = self.database.connect()
        holder.execute("begin; lock table sgd1.pool in share mode")
        stall = background(release)
        yield
        stall.result()

    @contextmanager
    def watch(self, per_block: int) -> Iterator[Callable[[int], Arrivals]]:
        """A notification leaves when its transaction commits, so nothing has to poll."""
        self.database.run(f"""
            create function announce() returns trigger language plpgsql as
            $$ begin perform pg_notify('block', new.block_number::text); return null; end $$;
            create trigger announce after update on {self.progress} for each row execute function announce();
            alter table {self.progress} enable always trigger announce""")

        def until(last: int) -> Arrivals:
            arrivals = {}
            for notice in listener.notifies(timeout=600):
                arrivals[int(notice.payload)] = time.perf_counter()
                if last in arrivals:
                    break
            return arrivals

        with self.database.connect() as listener:
            listener.execute("listen block")
            yield until


class Topic(Target):
    """Named as Debezium names it."""

    def __init__(self, lab: Lab, envelope: bool = False) -> None:
        super().__init__(lab)
        self.process = lab.kafka.process
        self.secret = json.dumps({"type": "kafka", "bootstrapServers": lab.kafka.address})
        self.topic, self.envelope = f"{self.name}.sgd1.pool", envelope
        self.settings: dict[str, Any] = {"bootstrap.servers": lab.kafka.address, "log_level": 0}
        admin = AdminClient(self.settings)
        # As graphtap would make it. Nothing is compacted before it has been checked.
        config = {"cleanup.policy": "compact", "min.compaction.lag.ms": "86400000"}
        admin.create_topics([NewTopic(self.topic, num_partitions=1, config=config)])[self.topic].result()
        self.first_offset = OFFSET_BEGINNING

    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "kafka", "topic": self.topic, "secret_name": "SINK"}

    @contextmanager
    def consumer(self, isolation: str = "read_committed") -> Iterator[Consumer]:
        consumer = Consumer(
            {
                **self.settings,
                "group.id": "bench",
                "isolation.level": isolation,
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "fetch.queue.backoff.ms": 10,
            }
        )
        try:
            yield consumer
        finally:
            consumer.close()

    def end_offset(self, consumer: Consumer) -> int:
        found: list[int] = []

        def ask() -> list[int]:
            # A new topic has no leader for a moment, and a request may never be answered.
            with suppress(KafkaException):
                found.append(consumer.get_watermark_offsets(TopicPartition(self.topic, 0), timeout=5)[1])
            return found

        wait_for("the topic's end", ask)
        return found[0]

    def settle(self) -> None:
        with self.consumer() as consumer:
            self.first_offset = self.end_offset(consumer)

    @contextmanager
    def awaiting_backlog(self, source: Source) -> Iterator[Callable[[], bool]]:
        end = self.first_offset + source.updates() + source.doomed_rows
        with self.consumer() as consumer:
            self.end_offset(consumer)
            yield lambda: self.end_offset(consumer) >= end

    def new_version(self, value: bytes | None) -> dict[str, Any] | None:
        """Debezium also publishes the UPDATE that closes the version before."""
        record: dict[str, Any] = json.loads(value or b"{}")
        if self.envelope:
            return record["after"] if record.get("op") == "c" else None
        return record

    def check(self, source: Source, where: str = "true") -> None:
        def rows(consumer: Consumer) -> Iterator[tuple[str, str]]:
            while True:
                for message in consumer.consume(1000, timeout=0.1):
                    if error := message.error():
                        if error.code() == KafkaError._PARTITION_EOF:
                            return
                        raise Failure(f"reading {self.topic}: {error}")
                    if row := self.new_version(message.value()):
                        yield row["vid"], row["fee_growth"]

        with self.consumer() as consumer:
            consumer.assign([TopicPartition(self.topic, 0, self.first_offset)])
            # Debezium also has the reverted blocks, whose vids the next ones take.
            source.expect_updates(dict(rows(consumer)).items() if self.envelope else rows(consumer))

    @contextmanager
    def stalled(self, seconds: float) -> Iterator[None]:
        def has_a_record() -> bool:
            # A new client each time, since one may never be answered again after another target's freeze.
            with self.consumer("read_uncommitted") as consumer, suppress(KafkaException):
                return consumer.get_watermark_offsets(TopicPartition(self.topic, 0), timeout=5)[1] > self.first_offset
            return False

        def freeze() -> None:
            wait_for("the first record", has_a_record, every=0.05)
            self.lab.kafka.process.freeze(seconds)

        stall = background(freeze)
        yield
        stall.result()

    @contextmanager
    def watch(self, per_block: int) -> Iterator[Callable[[int], Arrivals]]:
        """A block is visible when a consumer of committed records has its last version."""

        def until(last: int) -> Arrivals:
            arrivals: Arrivals = {}
            while last not in arrivals:
                message = consumer.poll(600)
                if message is None:
                    break
                now = time.perf_counter()
                if not message.error() and (row := self.new_version(message.value())):
                    block, place = divmod(int(row["vid"]), 1 << 32)
                    if place == per_block - 1:
                        arrivals[block] = now
            return arrivals

        with self.consumer() as consumer:
            consumer.assign([TopicPartition(self.topic, 0, self.first_offset)])
            yield until


class Blackhole(Target):
    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "blackhole"}

    def check(self, source: Source, where: str = "true") -> None:
        """It keeps nothing."""


class ClickHouse(Target):
    USER, PASSWORD = "graphtap", "graphtap-password"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.process, self.url = lab.clickhouse.process, f"http://{lab.clickhouse.address}"
        login = {"username": self.USER, "password": self.PASSWORD, "databaseName": "default"}
        self.secret = json.dumps({"type": "clickHouse", "url": self.url, **login})

    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "clickhouse", "table": self.name, "secret_name": "SINK"}

    def check(self, source: Source, where: str = "true") -> None:
        login = {"X-ClickHouse-User": self.USER, "X-ClickHouse-Key": self.PASSWORD}
        lines = http(self.url, f"select vid, fee_growth from {self.name} final".encode(), headers=login)
        source.expect_updates(line.partition("\t")[::2] for line in lines.decode().splitlines())


class Parquet(Target):
    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "file", "format": "parquet", "path": str(self.lab.folder / self.name)}

    def check(self, source: Source, where: str = "true") -> None:
        files = [str(path) for path in (self.lab.folder / self.name).rglob("*.parquet")]
        with duckdb.connect() as reader:
            source.expect_updates(reader.execute("select vid, fee_growth from read_parquet(?)", [files]).fetchall())


class Webhook(Target):
    """Keeps each request's body unread until the check."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        bodies: list[bytes] = []

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self) -> None:
                bodies.append(self.rfile.read(int(self.headers["content-length"])))
                self.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")

        self.bodies, self.server = bodies, ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        background(self.server.serve_forever)

    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "webhook", "url": f"http://127.0.0.1:{self.server.server_port}/"}

    def settle(self) -> None:
        self.bodies.clear()

    def check(self, source: Source, where: str = "true") -> None:
        source.expect_updates((row["vid"], row["fee_growth"]) for body in self.bodies for row in json.loads(body))

    def discard(self) -> None:
        self.server.shutdown()
        self.server.server_close()
        self.bodies.clear()

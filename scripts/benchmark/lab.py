"""The servers of one workload, on loopback ports and in a folder that is removed afterwards."""

import itertools
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import psycopg

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 900

# Durable, as Postgres is by default. Checkpoints and vacuums never fall inside a measurement.
POSTGRES_SETTINGS = (
    "fsync=on",
    "full_page_writes=on",
    "shared_buffers=1GB",
    "max_wal_size=32GB",
    "checkpoint_timeout=1h",
    "autovacuum=off",
    "max_replication_slots=200",
    # The built-in would otherwise wait up to five seconds to start a worker.
    "wal_retrieve_retry_interval=50ms",
)


class Failure(Exception):
    """A contender failed, or its result is wrong."""


def install(*tools: str) -> None:
    subprocess.run([ROOT / "scripts/install", *tools], check=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def http(
    url: str, body: bytes | None = None, method: str | None = None, headers: Mapping[str, str] | None = None
) -> bytes:
    request = urllib.request.Request(url, body, {"content-type": "application/json", **(headers or {})}, method=method)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=PATIENCE_SECONDS) as reply:
        return bytes(reply.read())


def post(url: str, body: object) -> Any:
    return json.loads(http(url, json.dumps(body).encode()))


def wait_for(what: str, done: Callable[[], object], every: float = 0.01) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not done():
        if time.monotonic() > deadline:
            raise Failure(f"gave up waiting for {what}")
        time.sleep(every)


def background(work: Callable[[], T]) -> Future[T]:
    """Unlike a pool's, this thread does not keep a failed benchmark from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Process:
    """A program in a process group of its own, with its output in a file."""

    def __init__(self, log: Path, *command: object, env: Mapping[str, str] | None = None) -> None:
        self.log = log
        self.frozen = threading.Lock()
        with log.open("w") as output:
            self.child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )

    def failure(self) -> Failure:
        return Failure(f"{self.log.stem} failed:\n{self.log.read_text()[-4000:]}")

    def alive(self) -> bool:
        """Raises if it is not."""
        if self.child.poll() is not None:
            raise self.failure()
        return True

    def wait_until(self, ready: Callable[[], object]) -> None:
        def answers() -> bool:
            self.alive()
            try:
                ready()
            except (OSError, psycopg.OperationalError):
                return False
            return True

        wait_for(self.log.stem, answers, every=0.05)

    def wait_for_port(self, port: int) -> None:
        self.wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close())

    def send(self, number: signal.Signals) -> None:
        if self.child.poll() is None:
            os.killpg(self.child.pid, number)

    def freeze(self, seconds: float) -> None:
        with self.frozen:
            self.send(signal.SIGSTOP)
            time.sleep(seconds)
            self.send(signal.SIGCONT)

    def stop(self, number: signal.Signals = signal.SIGKILL) -> None:
        self.send(number)
        self.child.wait()

    def cpu_seconds(self) -> float:
        """With that of its children, living or not."""

        def ticks(pid: object) -> list[int]:
            """Its own in user and kernel mode, then those of the children that it has reaped."""
            return [int(n) for n in Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]]

        pid = self.child.pid
        while True:
            with suppress(FileNotFoundError, ProcessLookupError):
                own = ticks(pid)
                living = sum(
                    sum(ticks(child)) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
                )
                # A child that was reaped meanwhile may be in neither sum.
                if ticks(pid)[2:] == own[2:]:
                    return (sum(own) + living) / os.sysconf("SC_CLK_TCK")
            self.alive()

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


class Database:
    def __init__(self, url: str) -> None:
        self.url = url

    def connect(self) -> psycopg.Connection[tuple[Any, ...]]:
        return psycopg.connect(self.url, autocommit=True)

    @cached_property
    def connection(self) -> psycopg.Connection[tuple[Any, ...]]:
        return self.connect()

    def run(self, sql: str, *params: object) -> None:
        self.connection.execute(sql, params or None)

    def row(self, sql: str, *params: object) -> tuple[Any, ...]:
        return self.connection.execute(sql, params or None).fetchone() or (None,)

    def value(self, sql: str, *params: object) -> Any:
        return self.row(sql, *params)[0]

    def wal_position(self) -> int:
        return int(self.value("select pg_current_wal_insert_lsn() - '0/0'"))

    def close(self) -> None:
        self.connection.close()


class Postgres:
    def __init__(self, lab: "Lab", *settings: str) -> None:
        install("postgres")
        folder, port = lab.path("postgres"), free_port()
        self.process = lab.serve("postgres", folder, port, *POSTGRES_SETTINGS, *settings, stop=signal.SIGQUIT)
        self.url = f"postgres://postgres:postgres@127.0.0.1:{port}"
        self.admin = Database(f"{self.url}/postgres")
        self.process.wait_until(lambda: self.admin.connect().close())

    def database(self, name: str) -> Database:
        self.admin.run(f"create database {name}")
        return Database(f"{self.url}/{name}")


class Server:
    def __init__(self, process: Process, port: int) -> None:
        process.wait_for_port(port)
        self.process, self.port, self.address = process, port, f"127.0.0.1:{port}"


class Lab(ExitStack):
    """Starts each server when it is first needed."""

    def __init__(self, binary: Path) -> None:
        super().__init__()
        self.binary = binary
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="graphtap-bench.")))
        # Under root, Postgres runs as another user.
        self.folder.chmod(0o755)
        self.numbers = itertools.count(1)

    def name(self, kind: str) -> str:
        return f"{kind}_{next(self.numbers)}"

    def path(self, kind: str) -> Path:
        return self.folder / self.name(kind)

    def start(
        self, kind: str, *command: object, env: Mapping[str, str] | None = None, stop: signal.Signals = signal.SIGKILL
    ) -> Process:
        process = Process(self.path(kind).with_suffix(".log"), *command, env=env)
        self.callback(process.stop, stop)
        return process

    def serve(
        self, service: str, *args: object, env: Mapping[str, str] | None = None, stop: signal.Signals = signal.SIGKILL
    ) -> Process:
        return self.start(service, ROOT / "scripts/services" / service, *args, env=env, stop=stop)

    @cached_property
    def sink(self) -> Postgres:
        return Postgres(self, "wal_level=replica")

    @cached_property
    def kafka(self) -> Server:
        install("kafka")
        port, env = free_port(), {"KAFKA_JAVA_OPTIONS": "-Xms1G -Xmx1G -XX:+UseG1GC"}
        return Server(self.serve("kafka", self.path("kafka"), port, free_port(), env=env), port)

    @cached_property
    def connect(self) -> Server:
        install("debezium")
        port = free_port()
        server = Server(self.serve("connect", self.path("connect"), port, self.kafka.port), port)
        server.process.wait_until(lambda: http(f"http://{server.address}/health"))
        return server

    @cached_property
    def clickhouse(self) -> Server:
        install("clickhouse")
        port = free_port()
        return Server(self.serve("clickhouse", self.path("clickhouse"), port), port)

    @cached_property
    def mysql(self) -> Server:
        install("mysql")
        port = free_port()
        return Server(self.serve("mysql", self.folder / "mysql", port, "mysql"), port)

    @cached_property
    def sqs(self) -> Server:
        install("sqs")
        port = free_port()
        return Server(self.serve("sqs", port, env={"SQS_JAVA_OPTIONS": "-Xms2G -Xmx2G -XX:+UseParallelGC"}), port)

    @cached_property
    def opensearch(self) -> Server:
        install("opensearch")
        port, env = free_port(), {"OPENSEARCH_JAVA_OPTS": "-Xms1G -Xmx1G -XX:+UseG1GC"}
        server = Server(self.serve("opensearch", self.path("opensearch"), port, free_port(), env=env), port)
        server.process.wait_until(lambda: http(f"http://{server.address}/_cluster/health?wait_for_status=yellow"))
        return server

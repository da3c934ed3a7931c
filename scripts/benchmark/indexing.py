"""What graphtap costs the real graph-node."""

import subprocess
import time
from collections.abc import Iterator

from .contenders import Pipeline
from .lab import ROOT, Lab, Postgres, free_port, install, post, wait_for
from .report import Section
from .targets import Tables
from .workloads import Options

RATE = "blocks per second"
WAL = "WAL bytes per block"


class GraphNode:
    """Indexes the tests' subgraph from a local chain."""

    def __init__(self, lab: Lab) -> None:
        install("graph-node")
        self.database = Postgres(lab).database("graph")
        self.chain, folder, admin = free_port(), lab.path("graph-node"), free_port()
        lab.serve("chain", self.chain).wait_for_port(self.chain)
        ports = (self.chain, free_port(), admin, free_port(), free_port())
        self.process = lab.serve("graph-node", folder, self.database.url, *ports)
        self.process.wait_for_port(admin)
        deploy = [str(word) for word in (ROOT / "scripts/services/deploy", folder, admin, "bench", "QmBench")]
        subprocess.run(deploy, check=True, stdout=subprocess.DEVNULL)
        self.head = 0

    def index(self, blocks: int) -> tuple[float, float]:
        """Mines the blocks, and returns the rate at which they were indexed and the WAL for each."""
        wal = "select pg_current_wal_insert_lsn() - '0/0'"
        head = "select block_number from subgraphs.head join subgraphs.deployment using (id) where subgraph = 'QmBench'"
        self.database.run("checkpoint")
        wal_before, start = self.database.value(wal), time.perf_counter()
        post(
            f"http://127.0.0.1:{self.chain}",
            {"jsonrpc": "2.0", "id": 1, "method": "anvil_mine", "params": [blocks, 12]},
        )
        self.head += blocks
        wait_for(
            "graph-node to index", lambda: self.process.alive() and self.database.value(head) == self.head, every=0.02
        )
        return blocks / (time.perf_counter() - start), float(self.database.value(wal) - wal_before) / blocks


def indexing(lab: Lab, options: Options) -> Iterator[Section]:
    """The real graph-node's indexing rate and WAL, with and without graphtap."""
    blocks = options.size(300, multiple=10)
    section = Section(f"graph-node indexing {blocks:,} blocks, every entity mirrored into Postgres")
    node = GraphNode(lab)
    node.index(blocks)

    def measure(label: str) -> None:
        for metric, value in zip((RATE, WAL), node.index(blocks), strict=True):
            section.add(label, metric, value)

    def measure_with_graphtap() -> None:
        target = Tables(lab)
        source = {"type": "subgraph_entity", "name": "*", "subgraphs": [{"name": "bench"}]}
        definition = {"sources": {"everything": source}, "sinks": {"copy": {"from": "everything", **target.sink(1)}}}
        pipeline = Pipeline(target, node.database.url, definition)
        pipeline.run("run", "--once")
        with pipeline.running() as process:
            measure("with graphtap")
            wait_for("graphtap to catch up", lambda: process.alive() and target.block() == node.head)
        pipeline.run("verify")
        pipeline.run("delete", "--yes")

    for _ in range(options.repeats):
        measure("without")
        measure_with_graphtap()
    section.compare("with graphtap", "without", RATE)
    section.compare("with graphtap", "without", WAL)
    yield section

"""Runs graphtap beside Postgres's logical replication, Debezium and Flink, and checks every result.

Prints Markdown tables of medians, with the lowest and highest run in brackets.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from . import workloads
from .backlogs import backlog_of
from .beside import beside
from .commands import commands, sink_loads
from .delays import confirmed, far_latency
from .distance import distance
from .idle import idle
from .indexing import indexing
from .lab import ROOT, Failure, Lab, install
from .latency import latency
from .queries import queries, query_latency, query_state
from .report import Section, chart
from .shapes import MIXED, NARROW
from .sinks import sinks
from .workloads import Options, backlog

Workload = Callable[[Lab, Options], Iterator[Section]]

LARGE = partial(backlog_of, updates=300_000, per_block=1000)
SMALL = partial(backlog_of, updates=100_000, per_block=5)

WORKLOADS: dict[str, tuple[Workload, str]] = {
    "load": (workloads.load, "first load of 1,000,000 rows into Postgres"),
    "backlog": (
        partial(backlog, updates=300_000, per_block=1000, every_sink=True),
        "300,000 updates in blocks of 1,000, into Postgres, Kafka and others",
    ),
    "sinks": (sinks, "100,000 updates into MySQL, OpenSearch, SQS, a hypertable, a handler and Avro"),
    "small": (partial(backlog, updates=100_000, per_block=5), "100,000 updates in blocks of 5"),
    "hot": (partial(backlog, updates=300_000, per_block=1000, hot=True), "backlog, to 1,000 entities"),
    "hot-small": (partial(backlog, updates=100_000, per_block=5, hot=True), "small, to 1,000 entities"),
    "reorgs": (partial(LARGE, reorgs=True, into_kafka=True), "backlog, with a reorg every 30 blocks"),
    "reorgs-small": (partial(SMALL, reorgs=True, into_kafka=True), "small, with a reorg every 30 blocks"),
    "undone": (partial(LARGE, reorgs=True, own_block=True, into_kafka=True), "reorgs, one of the sink's own block"),
    "undone-small": (partial(SMALL, reorgs=True, own_block=True), "reorgs-small, one of the sink's own block"),
    "mixed": (partial(LARGE, shape=MIXED), "backlog, of 14 mixed fields with lists"),
    "mixed-small": (partial(SMALL, shape=MIXED), "small, of 14 mixed fields with lists"),
    "narrow": (partial(LARGE, shape=NARROW), "backlog, of four fields"),
    "narrow-small": (partial(SMALL, shape=NARROW), "small, of four fields"),
    "latency": (latency, "commit to visible, at 20 blocks a second"),
    "far-latency": (far_latency, "latency, with the source 20 ms away"),
    "confirmed": (confirmed, "latency under confirmations, with 20,000 rows and 1,000,000"),
    "memory": (workloads.memory, "one transaction of 1,000,000 updates and a stalled sink"),
    "tenfold": (workloads.tenfold, "100,000 rows beside 1,000,000"),
    "wide": (workloads.wide, "50 tables beside 500"),
    "idle": (idle, "one subgraph moving beside 199 idle ones"),
    "distance": (distance, "30 tables, with the source or the sink far away"),
    "beside": (beside, "a live table, while one of 1,000,000 rows loads and reloads"),
    "commands": (commands, "validate, verify, a repair, a new version and --adopt, near and far"),
    "sink-loads": (sink_loads, "each other sink's load, reload and verify, near and far"),
    "queries": (queries, "five joins and aggregates, beside Flink"),
    "query-latency": (query_latency, "their commit to visible, on small and large tables"),
    "query-state": (query_state, "memory and restarts, with gigabytes of state"),
    "indexing": (indexing, "the real graph-node, with and without graphtap"),
}
# The others run the same code on other numbers.
TINY = ["load", "backlog", "undone-small", "sinks", "latency", "memory", "wide", "idle", "distance", "indexing"]
TINY += ["beside", "commands", "queries", "query-latency", "query-state"]


def arguments() -> argparse.Namespace:
    listed = "".join(f"\n  {name:<15}{about}" for name, (_, about) in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        "scripts/bench",
        description=__doc__,
        epilog=f"workloads:{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--scale", type=float, default=1, metavar="X", help="multiply every size by X")
    parser.add_argument(
        "--only", action="append", default=[], metavar="LABEL", help="run only this contender; may be repeated"
    )
    parser.add_argument("--binary", type=Path, metavar="FILE", help="default: build graphtap")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the rates as SVG")
    parser.add_argument("--tiny", action="store_true", help="only test the benchmark, with few rows and a debug build")
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    if given.repeats < 1 or not given.scale > 0:
        parser.error("--repeats and --scale must be above 0")
    return given


def build(profile: str) -> Path:
    install("rust")
    subprocess.run(
        ["cargo", "build", "--locked", *(["--release"] if profile == "release" else [])], cwd=ROOT, check=True
    )
    return Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / profile / "graphtap"


def main() -> int:
    given = arguments()
    options = Options(1, 0.002, given.only) if given.tiny else Options(given.repeats, given.scale, given.only)
    binary = (given.binary or build("debug" if given.tiny else "release")).resolve()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sections, status = [], 0
    names = given.workloads or (TINY if given.tiny else list(WORKLOADS))
    # Fresh servers keep one workload from bearing on the next, but take long to start.
    for group in [names] if given.tiny else [[name] for name in names]:
        start = time.monotonic()
        try:
            with Lab(binary) as lab:
                for section in (section for name in group for section in WORKLOADS[name][0](lab, options)):
                    if section.samples:
                        sections.append(section)
                        print(section.markdown(), flush=True)
        except Failure as failure:
            print(failure, file=sys.stderr)
            status = 1
        print(f"({', '.join(group)} took {time.monotonic() - start:.0f} s)\n", file=sys.stderr)
    drawn = chart(sections)
    if given.chart:
        given.chart.write_text(drawn)
    return status


if __name__ == "__main__":
    sys.exit(main())

"""The time from a block's commit in the source until it is visible in the target."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median, quantiles

from .contenders import BuiltIn, Contender, Debezium, Graphtap
from .lab import Failure, Lab, background
from .report import MEMORY, Section
from .source import Layout, Source
from .targets import Arrivals, Tables, Topic
from .workloads import Entry, Options

BLOCKS_PER_SECOND = 20
PER_BLOCK = 50
MEDIAN, P99 = "median ms", "p99 ms"


def write_blocks(source: Source, count: int) -> Arrivals:
    """Returns when each block's commit was acknowledged."""
    commits, start = {}, time.perf_counter()
    source.database.run("set synchronous_commit = on")
    for n in range(count):
        time.sleep(max(0, start + n / BLOCKS_PER_SECOND - time.perf_counter()))
        source.database.run("".join(source.block_sql(PER_BLOCK, str(source.head + 1))))
        source.moved_to(source.head + 1)
        commits[source.head] = time.perf_counter()
    return commits


def delays(commits: Arrivals, arrivals: Arrivals) -> Iterator[float]:
    """In milliseconds. A block that came in one commit with a later one is visible with that."""
    for block, committed in commits.items():
        seen = [when for later, when in arrivals.items() if later >= block]
        if not seen:
            raise Failure(f"block {block} never arrived")
        yield (min(seen) - committed) * 1000


def time_blocks(contender: Contender, options: Options, section: Section, confirmations: int = 0) -> None:
    """Loads, warms up, and then adds the latencies of each repeat."""
    source, blocks = contender.source, options.size(8 * BLOCKS_PER_SECOND, multiple=10)
    contender.load()
    contender.target.settle()
    with contender.target.watch(PER_BLOCK) as watch, contender.streaming() as cost:
        warm = background(partial(watch, source.head + blocks // 2 - confirmations))
        write_blocks(source, blocks // 2)
        warm.result()
        arrivals = background(partial(watch, source.head + blocks * options.repeats - confirmations))
        repeats = [write_blocks(source, blocks) for _ in range(options.repeats)]
        for commits in repeats:
            confirmed = {block - confirmations: when for block, when in commits.items()}
            waits = list(delays(confirmed, arrivals.result()))
            section.add(contender.label, MEDIAN, median(waits))
            section.add(contender.label, P99, quantiles(waits, n=100, method="inclusive")[98])
    section.add(contender.label, MEMORY, cost.megabytes)


def latency(lab: Lab, options: Options) -> Iterator[Section]:
    """Commit to visible, at 20 blocks a second of 50 updates, for eight seconds a repeat."""

    def source() -> Source:
        made = Source(lab, Layout(options.size(10_000)))
        made.fill()
        return made

    entries: list[Entry] = [
        ("graphtap into Postgres", lambda label: Graphtap(label, source(), Tables(lab))),
        ("built-in", lambda label: BuiltIn(label, source(), lab)),
        ("graphtap into Kafka", lambda label: Graphtap(label, source(), Topic(lab))),
        ("Debezium", lambda label: Debezium(label, source(), lab, Debezium.FOR_LATENCY)),
    ]
    section = Section(f"From commit to visible, at {BLOCKS_PER_SECOND} blocks a second of {PER_BLOCK} updates")
    for contender in (make(label) for label, make in entries if options.wants(label)):
        time_blocks(contender, options, section)
        contender.check()
        contender.discard()
    for metric in (MEDIAN, P99):
        section.compare("graphtap into Postgres", "built-in", metric)
        section.compare("graphtap into Kafka", "Debezium", metric)
    yield section

"""What subgraphs that do not move cost the one that does."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from .contenders import Graphtap
from .lab import Lab, background
from .latency import BLOCKS_PER_SECOND, MEDIAN, PER_BLOCK, delays, write_blocks
from .report import MEMORY, SECONDS, Section
from .source import Layout, Source
from .targets import Tables
from .workloads import Options

QUERIES, WAL = "source queries a block", "sink WAL bytes a block"
CALLS = "select sum(calls)::int8 from pg_stat_statements where query !~ 'bench[.]|pg_stat_statements'"


def idle(lab: Lab, options: Options) -> Iterator[Section]:
    """First load of 1, 20 and 200 small subgraphs. Then one of them gets blocks. Run once."""
    blocks, some = options.size(10 * BLOCKS_PER_SECOND, multiple=10), options.size(20, multiple=1)
    loads, live = Section("First load of small subgraphs"), Section("One subgraph moves beside idle ones")
    counts = sorted({1, some, max(2, options.size(200, multiple=1))})
    labels = [f"{count} in all" for count in counts]
    for label, count in zip(labels, counts, strict=True):
        layout = Layout(100, count, all_indexes=False, idle=count - 1)
        source = Source(lab, layout, "shared_preload_libraries=pg_stat_statements")
        source.fill()
        source.database.run("create extension pg_stat_statements")
        target = Tables(lab)
        contender = Graphtap(label, source, target)
        cost = contender.load()
        loads.add(label, SECONDS, cost.seconds)
        loads.add(label, MEMORY, cost.megabytes)
        with target.watch(PER_BLOCK) as watch, contender.streaming():
            warm = background(partial(watch, source.head + blocks // 4))
            write_blocks(source, blocks // 4)
            warm.result()
            queries, wal = source.database.value(CALLS), target.database.wal_position()
            arrivals = background(partial(watch, source.head + blocks))
            commits = write_blocks(source, blocks)
            live.add(label, MEDIAN, median(delays(commits, arrivals.result())))
            live.add(label, QUERIES, (source.database.value(CALLS) - queries) / blocks)
            live.add(label, WAL, (target.database.wal_position() - wal) / blocks)
        contender.check()
        contender.discard()
    loads.compare(labels[-1], labels[-2], SECONDS)
    for metric in (MEDIAN, QUERIES, WAL):
        live.compare(labels[-1], labels[0], metric)
    yield from (loads, live)

"""How long a live table waits while a large one is loaded beside it."""

import time
from collections.abc import Iterator
from functools import partial

from .contenders import Pipeline
from .lab import Failure, Lab, wait_for
from .latency import BLOCKS_PER_SECOND, PER_BLOCK
from .report import MEMORY, SECONDS, Section
from .source import Layout, Source, digest
from .targets import Tables
from .workloads import Options

LIVE, LARGE = "pool_aa", "pool"
LONGEST = "longest wait ms"
STEPS = {
    "first load": "*",
    "reload that changes no row": "*, cast(null as int) as spare",
    "reload that changes every row": "*, 1 as spare",
}


def definition(target: Tables, large_columns: str | None) -> dict[str, object]:
    tables = {LIVE: "*"} | ({LARGE: large_columns} if large_columns else {})
    subgraphs = [{"name": "bench1"}]
    return {
        "sources": {table: {"type": "subgraph_entity", "name": table, "subgraphs": subgraphs} for table in tables},
        "transforms": {
            f"some_{table}": {"sql": f"select {columns} from {table}", "primary_key": "id"}
            for table, columns in tables.items()
        },
        "sinks": {f"to_{table}": {**target.sink(1), "from": f"some_{table}", "table": table} for table in tables},
    }


def deliver_block(source: Source, target: Tables) -> float:
    """Writes a block of the live table, and returns the milliseconds until the sink shows it."""
    block = source.head + 1
    run = f"{source.layout.entities}, {source.first_update}, {PER_BLOCK}, {block}"
    source.database.run(f"call bench.update_entities('sgd1.{LIVE}', {run}); call bench.move_head(1, {block})")
    source.moved_to(block)
    start, arrived = time.perf_counter(), f"select max(vid) >> 32 >= {block} from sgd1.{LIVE}"
    wait_for("a block of the live table", partial(target.database.value, arrived), every=0.005)
    return (time.perf_counter() - start) * 1000


def beside(lab: Lab, options: Options) -> Iterator[Section]:
    """A table of 1,000,000 rows is added to a pipeline, and then edited twice. Run once."""
    rows = options.size(1_000_000)
    source = Source(lab, Layout(1000, tables=2, all_indexes=False, first_table=rows))
    source.fill()
    target = Tables(lab)
    Pipeline(target, source.database.url, definition(target, None)).run("run", "--once")
    section = Section(f"A live table, while one of {rows:,} rows loads")
    for label, columns in STEPS.items():
        source.settle()
        target.settle()
        with Pipeline(target, source.database.url, definition(target, columns)).running() as process:
            start, log = time.perf_counter(), process.log.read_text
            waits: list[float] = []
            wait_for("the load to begin", lambda: process.alive() and ": loading " in log())  # noqa: B023
            while process.alive() and not (waits and ": loaded " in log()):
                waits.append(deliver_block(source, target))
                time.sleep(1 / BLOCKS_PER_SECOND)
            section.add(label, LONGEST, max(waits))
            section.add(label, SECONDS, time.perf_counter() - start)
            section.add(label, MEMORY, process.peak_megabytes())
        for table in source.layout.all_tables():
            found = digest(target.database, source.layout.shape, table)
            source.expect_table(table, "upper_inf(block_range)", found)
    if target.database.value(f"select sum(spare) from sgd1.{LARGE}") != rows:
        raise Failure("the last reload did not change every row")
    target.discard()
    yield section

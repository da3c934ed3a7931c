"""Joins and aggregates: their rate beside Flink's, their latency, and what a large state costs."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median, quantiles

from .exchange import JOIN, PLAIN, QUERIES, Exchange, Query, QueryPipeline
from .flink import BACKENDS, Flink
from .lab import Lab, background
from .latency import BLOCKS_PER_SECOND, P99, PER_BLOCK, delays, write_blocks
from .report import CPU, MEMORY, Section
from .targets import Blackhole, Tables
from .workloads import Options, measure

OURS, INTO_POSTGRES = "graphtap", "graphtap into Postgres"
# Below this scale the time goes into starting programs, so Flink and all queries but one are left out.
TINY_SCALE = 0.01
CALLDATA_BYTES = 1800
WIDE_JOIN = replace(
    JOIN, columns=f"calldata BYTES, {JOIN.columns}", sql=JOIN.sql.replace("SELECT", "SELECT s.calldata,")
)


def chosen(options: Options) -> tuple[list[Query], Options]:
    """`--only` takes the names of queries too. Returns those, and the options without them."""
    known = {query.name: query for query in (PLAIN, *QUERIES)}
    named = [query for name, query in known.items() if name in options.only]
    default = [known["left-join"]] if options.scale < TINY_SCALE else list(known.values())
    return named or default, replace(options, only=[it for it in options.only if it not in known])


def by_source(lab: Lab, queries: list[Query], rows: int) -> Iterator[tuple[Exchange, list[Query]]]:
    """Queries share a source if the same entity changes under them."""
    for entity in dict.fromkeys(query.entities[0] for query in queries):
        source = Exchange(lab, entity, rows)
        source.fill()
        source.settle()
        yield source, [query for query in queries if query.entities[0] == entity]


def queries(lab: Lab, options: Options) -> Iterator[Section]:
    """A backlog of 300,000 changes, to as many rows."""
    wanted, options = chosen(options)
    changes = options.size(300_000)
    peers = [label for label in BACKENDS if options.wants(label) and options.scale >= TINY_SCALE]
    entries = [(OURS, Blackhole)] * options.repeats + [(INTO_POSTGRES, Tables)]
    for source, group in by_source(lab, wanted, changes):
        runs = [
            QueryPipeline(label, source, target(lab), query)
            for query in group
            for label, target in entries
            if options.wants(label)
        ]
        for run in runs:
            run.load()
        source.write_backlog(changes, 1000)
        flink = Flink(lab, source) if peers else None
        for query in group:
            section = Section(f"Query {query.name}: {changes:,} changes in blocks of 1,000")
            for run in (run for run in runs if run.query is query):
                measure(run, run.catch_up, changes, section)
                run.discard()
            for label, cost in flink.run(query, peers * options.repeats) if flink else ():
                section.add_cost(label, changes, cost)
            for label in peers:
                section.compare(OURS, label)
                section.compare(OURS, label, CPU)
            yield section


def follow(run: QueryPipeline, blocks: int) -> list[float]:
    """Each block's milliseconds from commit to visible, after a warm-up."""
    waits: list[float] = []
    with run.target.watch(PER_BLOCK) as watch, run.streaming():
        for count in (blocks // 5, blocks):
            arrivals = background(partial(watch, run.source.head + count))
            waits = list(delays(write_blocks(run.source, count), arrivals.result()))
    return waits


def refresh_milliseconds(source: Exchange, query: Query) -> float:
    source.database.run(f"create materialized view answer as {query.sql}")
    start = time.perf_counter()
    source.database.run("refresh materialized view answer")
    seconds = time.perf_counter() - start
    source.database.run("drop materialized view answer")
    return seconds * 1000


def query_latency(lab: Lab, options: Options) -> Iterator[Section]:
    """Commit to visible in Postgres, on 10,000 rows and on 300,000. Run once."""
    wanted, blocks = chosen(options)[0], options.size(10 * BLOCKS_PER_SECOND, multiple=5)
    for rows in sorted({options.size(10_000), options.size(300_000)}):
        section = Section(f"Queries on {rows:,} rows, at {BLOCKS_PER_SECOND} blocks a second of {PER_BLOCK} changes")
        for source, group in by_source(lab, wanted, rows):
            for query in group:
                run = QueryPipeline(query.name, source, Tables(lab), query)
                run.load()
                run.target.settle()
                waits = follow(run, blocks)
                run.check()
                run.discard()
                section.add(query.name, "median ms", median(waits))
                section.add(query.name, P99, quantiles(waits, n=100, method="inclusive")[98])
                if query is not PLAIN:
                    section.add(query.name, "REFRESH ms", refresh_milliseconds(source, query))
                    section.compare(query.name, PLAIN.name, P99)
        yield section


def query_state(lab: Lab, options: Options) -> Iterator[Section]:
    """The join on 2,500 swaps with wide calldata, and on 250,000: a load, a backlog, then restarts."""
    section, restart = Section("A small state and a large one"), "restart seconds"
    sizes = {f"{rows:,} swaps": rows for rows in (options.size(2500, 100), options.size(250_000, 100))}
    for label, rows in sizes.items():
        source = Exchange(lab, "swap", rows, CALLDATA_BYTES)
        source.fill()
        run = QueryPipeline(label, source, Tables(lab), WIDE_JOIN)
        load = run.load()
        section.add(label, "load seconds", load.seconds)
        section.add(label, f"load's {MEMORY}", load.megabytes)
        source.write_backlog(rows // 20, min(rows // 20, 1000))
        section.add(label, f"backlog's {MEMORY}", run.catch_up().megabytes)
        for _ in range(options.repeats):
            # With a block to deliver, it has to use its state.
            write_blocks(source, 1)
            section.add(label, restart, run.catch_up().seconds)
        # Blocks in use, since a file may be longer than what was written to it.
        section.add(label, "state MB", sum(file.stat().st_blocks for file in run.state.rglob("*")) * 512 / 1e6)
        run.check()
        run.discard()
    small, large = sizes
    section.compare(large, small, restart)
    yield section

"""Backlogs with reorgs, and of other shapes of table."""

from collections.abc import Iterator

from .contenders import BuiltIn, Debezium, GraphtapUntilVisible
from .lab import Lab
from .report import MEMORY, Section
from .shapes import POOL, Shape
from .source import Layout
from .targets import Tables, Topic
from .workloads import KAFKA, Entry, Options, attach, each, race, twin_sources

BLOCKS_PER_REORG = 30


def backlog_of(
    lab: Lab,
    options: Options,
    updates: int,
    per_block: int,
    shape: Shape = POOL,
    reorgs: bool = False,
    own_block: bool = False,
    into_kafka: bool = False,
) -> Iterator[Section]:
    """With `own_block`, the backlog begins with a reorg that undoes the last block that the sinks have."""
    updates = max(options.size(updates), 4 * per_block)
    ours, theirs = twin_sources(lab, Layout(updates, shape=shape))
    if own_block:
        each((ours, theirs), lambda source: source.write_doomed_block(per_block))
    entries: list[Entry] = [
        ("graphtap", lambda label: GraphtapUntilVisible(label, ours, Tables(lab))),
        ("built-in", lambda label: BuiltIn(label, theirs, lab)),
    ]
    kafka_entries: list[Entry] = [
        (KAFKA, lambda label: GraphtapUntilVisible(label, ours, Topic(lab))),
        ("Debezium", lambda label: Debezium(label, theirs, lab)),
    ]
    postgres = attach(options, entries, options.repeats)
    kafka = attach(options, kafka_entries if into_kafka else [], options.repeats)
    every = BLOCKS_PER_REORG if reorgs else None
    each({one.source for one in postgres + kafka}, lambda source: source.write_backlog(updates, per_block, every))

    title = f"{updates:,} updates to {shape.name} in blocks of {per_block:,}"
    title += ", with reorgs" * reorgs + ", one of the sink's block" * own_block
    section = Section(title, charted=True)
    race(postgres + kafka, updates, section)
    section.compare("graphtap", "built-in")
    section.compare(KAFKA, "Debezium")
    section.compare(KAFKA, "Debezium", MEMORY)
    yield section

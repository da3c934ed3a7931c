"""A pipeline of many tables whose source or sink is far away."""

from collections.abc import Iterator

from .contenders import BuiltIn, Graphtap
from .lab import Lab
from .proxy import far
from .report import SECONDS, Section
from .source import Layout, Source
from .targets import Tables
from .workloads import Entry, Options, measure

NEAR, FAR_SINK, FAR_SOURCE = "graphtap near", "graphtap, far sink", "graphtap, far source"
BUILT_IN = "built-in, far"


def distance(lab: Lab, options: Options) -> Iterator[Section]:
    """First load of 30 tables, one of them large, and then a start that finds nothing to do."""
    tables, small = min(30, max(2, options.size(30, multiple=1))), options.size(1000, multiple=100)
    layout = Layout(small, tables=tables, all_indexes=False, first_table=options.size(200_000))
    rows = sum(map(layout.rows, layout.table_names()))
    source, delay = Source(lab, layout), options.delay
    source.fill()
    source.settle()

    def far_sink() -> Tables:
        target = Tables(lab)
        target.secret = far(lab, target.secret, delay)
        return target

    far_source = far(lab, source.database.url, delay)
    entries: list[Entry] = [
        (NEAR, lambda label: Graphtap(label, source, Tables(lab))),
        (FAR_SINK, lambda label: Graphtap(label, source, far_sink())),
        (FAR_SOURCE, lambda label: Graphtap(label, source, Tables(lab), url=far_source)),
        # It runs in the sink's server, so either distance is the same to it.
        (BUILT_IN, lambda label: BuiltIn(label, source, lab, url=far_source)),
    ]
    loads = Section(f"First load of {tables} tables with {rows:,} rows, near and {delay * 1000:g} ms away")
    starts = Section("A start and a stop with those tables")
    for label, make in entries * options.fewer_repeats:
        if options.wants(label):
            contender = make(label)
            measure(contender, contender.load, rows, loads)
            if label != BUILT_IN:
                starts.add(label, SECONDS, contender.catch_up().seconds)
            contender.discard()
    for label in (FAR_SINK, FAR_SOURCE):
        loads.compare(label, BUILT_IN)
    yield from (loads, starts)

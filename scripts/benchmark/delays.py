"""The latency of blocks that come from far away, or from the tables."""

from collections.abc import Iterator

from .contenders import BuiltIn, Graphtap
from .lab import Lab
from .latency import MEDIAN, P99, time_blocks
from .proxy import far
from .report import Section
from .source import Layout, Source
from .targets import Tables
from .workloads import Options

CONFIRMATIONS = 10


def far_latency(lab: Lab, options: Options) -> Iterator[Section]:
    """As `latency`, with the source 20 ms away."""
    section = Section("From commit to visible, with the source 20 ms away")
    for label in filter(options.wants, ("graphtap", "built-in")):
        source = Source(lab, Layout(options.size(10_000)))
        source.fill()
        url = far(lab, source.database.url, 0.02)
        ours = label == "graphtap"
        contender = Graphtap(label, source, Tables(lab), url=url) if ours else BuiltIn(label, source, lab, url)
        time_blocks(contender, options, section)
        contender.check()
        contender.discard()
    for metric in (MEDIAN, P99):
        section.compare("graphtap", "built-in", metric)
    yield section


def confirmed(lab: Lab, options: Options) -> Iterator[Section]:
    """From the commit that confirms a block until it is visible, in tables that were never vacuumed."""
    section = Section(f"From a block's {CONFIRMATIONS}th confirmation to visible")
    for spec in ("1.3.0", "1.2.0"):
        small, large = (f"{options.size(rows):,} rows, spec {spec}" for rows in (20_000, 1_000_000))
        for label, rows in ((small, 20_000), (large, 1_000_000)):
            source = Source(lab, Layout(options.size(rows), all_indexes=False))
            source.fill(vacuum=False)
            source.database.run("update subgraphs.subgraph_manifest set spec_version = %s", spec)
            contender = Graphtap(label, source, Tables(lab), keys={"confirmations": CONFIRMATIONS})
            time_blocks(contender, options, section, CONFIRMATIONS)
            contender.pipeline.run("verify")
            contender.discard()
        section.compare(large, small, MEDIAN)
    yield section

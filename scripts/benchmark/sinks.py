"""A backlog into the sinks that have no peer, each beside `blackhole` and its server's own bulk rate."""

from collections.abc import Callable, Iterator
from statistics import median

from .avro import AvroTopic
from .contenders import Graphtap
from .endpoints import Handler, Queue
from .lab import Lab
from .report import RATE, Section, figure
from .source import Layout, Source
from .stores import Hypertable, MySql, OpenSearch, OwnBulkRate, Store
from .targets import Blackhole, Target, Topic
from .workloads import Options, measure

Targets = dict[str, Callable[[Lab], Target]]

JSON, AVRO = "Kafka in JSON", "Kafka in Avro"
TARGETS: Targets = {
    "MySQL": MySql,
    "OpenSearch": OpenSearch,
    "hypertable": Hypertable,
    "handler": Handler,
    JSON: Topic,
    AVRO: AvroTopic,
}


def own(label: str) -> str:
    return f"{label}: the server alone"


def backlog_into(lab: Lab, options: Options, updates: int, targets: Targets) -> Iterator[Section]:
    targets = {label: make for label, make in targets.items() if options.wants(label)}
    if not targets:
        return
    source = Source(lab, Layout(updates, all_indexes=False))
    source.fill()
    runs = []
    for label, make in [("blackhole", Blackhole), *targets.items()] * options.repeats:
        ours = Graphtap(label, source, make(lab))
        ours.load()
        theirs = [OwnBulkRate(own(label), source, ours.target)] if isinstance(ours.target, Store) else []
        runs.append([ours, *theirs])
    source.write_backlog(updates, 1000)

    section = Section(f"{updates:,} updates to distinct entities in blocks of 1,000")
    for contenders in runs:
        for contender in contenders:
            measure(contender, contender.catch_up, updates, section)
        for contender in contenders:
            contender.discard()
    rates = {label: median(samples[RATE]) for label, samples in section.samples.items()}
    for label in (label for label in targets if own(label) in rates):
        ratio = rates[label] / min(rates["blackhole"], rates[own(label)])
        section.ratios.append(f"{label} / the lower of blackhole and the server alone: {figure(ratio)}×")
    section.compare(AVRO, JSON)
    yield section


def sinks(lab: Lab, options: Options) -> Iterator[Section]:
    yield from backlog_into(lab, options, options.size(100_000), TARGETS)
    # A queue takes, and gives back, only ten messages a request.
    yield from backlog_into(lab, options, options.size(30_000), {"SQS": Queue})

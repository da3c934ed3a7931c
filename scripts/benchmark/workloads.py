"""The workloads. Contenders take turns within each repeat, so drift in the machine hits them alike."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from .contenders import BuiltIn, Contender, Cost, Debezium, Graphtap, GraphtapUntilVisible, Limit
from .lab import Lab, background
from .report import MEMORY, SECONDS, Section
from .source import Layout, Source
from .targets import Blackhole, ClickHouse, Parquet, Tables, Topic, Webhook

# Nineteen rows in twenty pass it.
FILTER = "fee_tier > 0"

KAFKA = "graphtap into Kafka"
LIMIT = "decoding alone"


@dataclass(frozen=True)
class Options:
    repeats: int
    scale: float
    """Multiplies every size and duration."""
    only: list[str]
    """The labels of the contenders to run; all if there are none."""

    @property
    def fewer_repeats(self) -> int:
        """For the figures that have no peer to beat."""
        return (self.repeats + 2) // 3

    @property
    def delay(self) -> float:
        """The seconds that a proxy adds each way."""
        return 0.02 * min(self.scale, 1)

    def size(self, full: int, multiple: int = 1000) -> int:
        return max(1, round(full * self.scale / multiple)) * multiple

    def wants(self, label: str) -> bool:
        return not self.only or label in self.only


Entry = tuple[str, Callable[[str], Contender]]
"""A contender's label, and how to make it."""


def each(sources: Iterable[Source], work: Callable[[Source], None]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, sources))


def twin_sources(lab: Lab, layout: Layout) -> tuple[Source, Source]:
    """graphtap's, and one for the peers, who would be slowed by the replica identity that it sets."""
    twins = Source(lab, layout), Source(lab, layout)
    each(twins, Source.fill)
    return twins


def attach(options: Options, entries: list[Entry], repeats: int) -> list[Contender]:
    contenders = []
    for _ in range(repeats):
        for label, make in entries:
            if options.wants(label):
                contenders.append(make(label))
                contenders[-1].load()
    return contenders


def measure(contender: Contender, work: Callable[[], Cost], rows: int, section: Section) -> None:
    contender.prepare()
    contender.target.settle()
    servers = {"source CPU µs": contender.source.server.process, "sink CPU µs": contender.target.process}
    before = {metric: (process, process.cpu_seconds()) for metric, process in servers.items() if process}
    section.add_cost(contender.label, rows, work())
    for metric, (process, start) in before.items():
        section.add(contender.label, metric, (process.cpu_seconds() - start) * 1e6 / rows)
    contender.check()


def race(contenders: list[Contender], updates: int, section: Section) -> None:
    for contender in contenders:
        measure(contender, contender.catch_up, updates, section)
        contender.discard()


def load(lab: Lab, options: Options) -> Iterator[Section]:
    """First load of 1,000,000 rows into Postgres, key built."""
    rows = options.size(1_000_000)
    section = Section(f"First load of {rows:,} rows into Postgres", charted=True)
    source = Source(lab, Layout(rows, all_indexes=False))
    source.fill()
    source.settle()
    entries: list[Entry] = [
        ("graphtap", lambda label: Graphtap(label, source, Tables(lab))),
        ("built-in", lambda label: BuiltIn(label, source, lab)),
    ]
    for label, make in entries * options.repeats:
        if options.wants(label):
            contender = make(label)
            measure(contender, contender.load, rows, section)
            contender.discard()
    section.compare("graphtap", "built-in")
    yield section


def backlog(
    lab: Lab, options: Options, updates: int, per_block: int, hot: bool = False, every_sink: bool = False
) -> Iterator[Section]:
    """Writing a backlog takes far longer than reading it, so all contenders share one."""
    updates = options.size(updates)
    ours, theirs = twin_sources(lab, Layout(1000 if hot else updates))
    entries: list[Entry] = [
        ("graphtap", lambda label: GraphtapUntilVisible(label, ours, Tables(lab))),
        ("built-in", lambda label: BuiltIn(label, theirs, lab)),
        (LIMIT, lambda label: Limit(label, theirs, lab)),
        ("graphtap with a filter", lambda label: GraphtapUntilVisible(label, ours, Tables(lab), FILTER)),
    ]
    kafka_entries: list[Entry] = [
        (KAFKA, lambda label: GraphtapUntilVisible(label, ours, Topic(lab))),
        ("Debezium", lambda label: Debezium(label, theirs, lab)),
    ]
    other_entries: list[Entry] = [
        ("blackhole", lambda label: Graphtap(label, ours, Blackhole(lab))),
        ("ClickHouse", lambda label: Graphtap(label, ours, ClickHouse(lab))),
        ("Parquet", lambda label: Graphtap(label, ours, Parquet(lab))),
        ("webhook", lambda label: Graphtap(label, ours, Webhook(lab))),
    ]
    into_postgres = attach(options, entries if every_sink else entries[:3], options.repeats)
    into_kafka = attach(options, [] if hot else kafka_entries, options.repeats)
    into_others = attach(options, other_entries if every_sink else [], options.fewer_repeats)

    wal, per_update = Section("WAL written for that backlog"), "bytes per update"

    def write(source: Source) -> None:
        start = source.database.wal_position()
        source.write_backlog(updates, per_block)
        written = source.database.wal_position() - start
        wal.add("with graphtap" if source is ours else "without", per_update, written / updates)

    each({contender.source for contender in into_postgres + into_kafka + into_others}, write)
    wal.compare("with graphtap", "without", per_update)

    title = f"{updates:,} updates to {'1,000 hot' if hot else 'distinct'} entities in blocks of {per_block:,}"
    postgres = Section(f"{title}, into Postgres", charted=True)
    kafka = Section(f"{title}, into Kafka", charted=True)
    others = Section("The same backlog into graphtap's other sinks")
    race(into_postgres, updates, postgres)
    race(into_kafka, updates, kafka)
    race(into_others, updates, others)

    postgres.compare("graphtap", "built-in")
    postgres.compare("graphtap", LIMIT)
    postgres.compare("graphtap with a filter", "graphtap")
    yield postgres
    if into_kafka and LIMIT in postgres.samples:
        kafka.samples[LIMIT] = postgres.samples[LIMIT]
    kafka.compare(KAFKA, "Debezium")
    kafka.compare(KAFKA, LIMIT)
    kafka.compare(KAFKA, "Debezium", MEMORY)
    yield kafka
    if every_sink:
        for label, _ in other_entries[1:]:
            others.compare(label, "blackhole")
        yield from (others, wal)


def memory(lab: Lab, options: Options) -> Iterator[Section]:
    """One transaction of 1,000,000 updates, with the sink stalled for ten seconds. Run once."""
    updates, stall = options.size(1_000_000), 10 * min(options.scale, 1)
    ours, theirs = twin_sources(lab, Layout(updates, all_indexes=False))
    entries: list[Entry] = [
        ("graphtap into Postgres", lambda label: Graphtap(label, ours, Tables(lab))),
        (KAFKA, lambda label: Graphtap(label, ours, Topic(lab))),
        ("Debezium", lambda label: Debezium(label, theirs, lab)),
    ]
    contenders = attach(options, entries, repeats=1)
    each({contender.source for contender in contenders}, lambda source: source.write_backlog(updates, updates))
    section = Section(f"One transaction of {updates:,} updates, with the sink stalled for {stall:g} s")

    def run(contender: Contender) -> Cost:
        with contender.target.stalled(stall):
            cost = contender.catch_up()
        contender.check()
        return cost

    for contender in contenders:
        contender.target.settle()
    # Nothing is timed here, so they all run at once.
    for contender, cost in [(contender, background(partial(run, contender))) for contender in contenders]:
        section.add(contender.label, MEMORY, cost.result().megabytes)
    for label, _ in entries[:2]:
        section.compare(label, "Debezium", MEMORY)
    yield section


def growth(lab: Lab, title: str, layouts: dict[str, Layout], per_block: int) -> Iterator[Section]:
    """Loads each layout, then updates each of its entities."""
    loads, backlogs = Section(f"{title}: first load"), Section(f"{title}: backlog")
    for label, layout in layouts.items():
        source, rows = Source(lab, layout), layout.entities * len(layout.all_tables())
        source.fill()
        contender = Graphtap(label, source, Tables(lab))
        source.settle()
        measure(contender, contender.load, rows, loads)
        source.write_backlog(layout.entities, min(per_block, layout.entities))
        race([contender], rows, backlogs)
    small, large = layouts
    for section in (loads, backlogs):
        section.compare(large, small, SECONDS)
        section.compare(large, small, MEMORY)
        yield section


def tenfold(lab: Lab, options: Options) -> Iterator[Section]:
    """A load and a backlog of 100,000 rows, and of 1,000,000. Run once."""
    small = options.size(100_000, multiple=100)
    layouts = {f"{rows:,} rows": Layout(rows, all_indexes=False) for rows in (small, 10 * small)}
    return growth(lab, "Ten times the data", layouts, per_block=1000)


def wide(lab: Lab, options: Options) -> Iterator[Section]:
    """50 tables across 2 deployments, and 500 across 20. Run once."""
    fewest = options.size(2, multiple=1)
    tables, entities = min(25, max(2, options.size(25, multiple=1))), options.size(1000, multiple=100)
    layouts = {
        f"{n * tables} tables in {n} deployments": Layout(entities, n, tables, all_indexes=False)
        for n in (fewest, 10 * fewest)
    }
    return growth(lab, f"Ten times the tables, of {entities:,} rows each", layouts, per_block=100)

"""The commands and loads that have no peer, on a small table and a large one, near and far."""

import json
import re
from collections.abc import Callable, Iterator

from .contenders import Graphtap, Pipeline
from .endpoints import Queue
from .lab import Lab
from .proxy import far
from .report import MEMORY, Section
from .source import Layout, Source
from .stores import MySql, OpenSearch
from .targets import ClickHouse, Parquet, Tables, Target, Topic, Webhook
from .workloads import Options

# Kafka's broker names its own address, so no proxy can stand before it.
NEAR_ONLY: dict[str, Callable[[Lab], Target]] = {"Kafka": Topic, "Parquet": Parquet}
ALSO_FAR: dict[str, Callable[[Lab], Target]] = {
    "MySQL": MySql,
    "ClickHouse": ClickHouse,
    "OpenSearch": OpenSearch,
    "webhook": Webhook,
    "SQS": Queue,
}
VERIFIABLE = ("Kafka", "MySQL", "ClickHouse", "OpenSearch")


def time_commands(label: str, source: Source, contender: Graphtap, target: Tables, section: Section) -> None:
    def step(name: str, *command: str) -> None:
        section.add(label, name, contender.pipeline.run(*command).seconds)
        contender.check()

    def serve(version: int) -> None:
        source.database.run(f"update subgraphs.subgraph set current_version = 'v{version}' where id = 's1'")

    step("load", "run", "--once")
    step("validate", "validate")
    step("verify", "verify")
    target.database.run("update sgd1.pool set tick = 0 where vid % 100 = 0")
    step("--repair", "verify", "--repair")
    serve(2)
    step("new version", "run", "--once")
    contender.pipeline.run("delete", "--yes")
    serve(1)
    target.database.run("drop schema graphtap cascade; update sgd1.pool set _gs_gid = vid")
    step("--adopt", "run", "--once", "--adopt")
    contender.pipeline.run("delete", "--yes")
    contender.discard()


def commands(lab: Lab, options: Options) -> Iterator[Section]:
    """Into Postgres. The repair is of one row in a hundred, and the new version has the same rows. Run once."""
    section = Section(f"Seconds for each command, near and {options.delay * 1000:g} ms away")
    for rows in sorted({1000, options.size(300_000)}):
        source = Source(lab, Layout(rows, deployments=2, all_indexes=False))
        source.fill()
        # The second deployment is only the next version of the first.
        source.layout = Layout(rows)
        for place in filter(options.wants, ("near", "far source", "far sink")):
            target, url = Tables(lab), source.database.url
            if place == "far source":
                url = far(lab, url, options.delay)
            elif place == "far sink":
                target.secret = far(lab, target.secret, options.delay)
            time_commands(f"{rows:,} rows, {place}", source, Graphtap(place, source, target, url=url), target, section)
    yield section


def moved_away(contender: Graphtap, seconds: float) -> Pipeline:
    """The same pipeline, with a proxy before the sink."""
    target, definition = contender.target, json.dumps(contender.definition())
    address = re.findall(r"127\.0\.0\.1:\d+", target.secret + definition)[0]
    proxy = far(target.lab, f"//{address}/", seconds).strip("/")
    target.secret = target.secret.replace(address, proxy)
    return Pipeline(target, contender.source.database.url, json.loads(definition.replace(address, proxy)))


def sink_loads(lab: Lab, options: Options) -> Iterator[Section]:
    """Each other sink's first load, `verify`, and a reload that changes no row. Run once."""
    section = Section(f"Seconds for each sink's loads, near and {options.delay * 1000:g} ms away")
    places = [(name, make, "near") for name, make in (NEAR_ONLY | ALSO_FAR).items()]
    places += [(name, make, "far") for name, make in ALSO_FAR.items()]
    for rows in sorted({1000, options.size(50_000)}):
        source = Source(lab, Layout(rows, all_indexes=False))
        source.fill()
        # So that the checks count every row.
        source.first_update = 0
        for name, make, place in sorted((it for it in places if options.wants(it[0])), key=lambda it: it[0]):
            label = f"{name}, {rows:,} rows, {place}"
            contender = Graphtap(label, source, make(lab))
            pipeline = moved_away(contender, options.delay) if place == "far" else contender.pipeline
            load = pipeline.run("run", "--once")
            contender.check()
            reload = pipeline.run("reload")
            section.add(label, "load", load.seconds)
            section.add(label, "reload", reload.seconds)
            section.add(label, MEMORY, max(load.megabytes or 0, reload.megabytes or 0))
            if name in VERIFIABLE:
                section.add(label, "verify", pipeline.run("verify").seconds)
            contender.discard()
    yield section

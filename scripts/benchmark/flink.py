"""Apache Flink, running a query on the changes that the source holds."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from .contenders import Cost
from .exchange import Exchange, Query
from .lab import Failure, Lab, install

BACKENDS = {"Flink in memory": "hashmap", "Flink on disk": "rocksdb"}
PARALLELISM = 2
JAVA_OPTIONS = "-Xms4G -Xmx4G -XX:+UseParallelGC"
# It takes no checkpoints, which is the default.
SETTINGS = {
    "parallelism.default": PARALLELISM,
    "pipeline.object-reuse": "true",
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "5 s",
    "table.exec.mini-batch.size": 50_000,
    "table.exec.sink.upsert-materialize": "NONE",
    "taskmanager.memory.managed.size": "1 gb",
}

COLUMNS = {
    "token": {"id": "STRING", "symbol": "STRING"},
    "pool": {"id": "STRING", "token_0": "STRING", "token_1": "STRING"},
    "stake": {"id": "STRING", "pool": "STRING", "amount": "DECIMAL(38)"},
    "swap": {"id": "STRING", "pool": "STRING", "amount": "DECIMAL(38)"},
}
# Each gives a block, an id and a line of JSON for every change. Only stakes need an envelope.
INSERTS = "select {block}, id, json_build_object({fields}) from sgd1.{entity}"
CHANGES = """
    with versions as (
      select id, lower(block_range) as opened, upper(block_range) as closed, json_build_object({fields}) as fields
      from sgd1.stake)
    select coalesce(new.opened, old.closed), id, json_build_object(
      'before', old.fields, 'after', new.fields,
      'op', case when old.id is null then 'c' when new.id is null then 'd' else 'u' end)
    from (select *, closed as block from versions where closed is not null) old
    full join (select *, opened as block from versions) new using (id, block)"""


class Flink:
    """It reads files, one for each of its tasks, which are split by id as a topic's partitions are."""

    def __init__(self, lab: Lab, source: Exchange) -> None:
        install("flink")
        self.lab, self.source = lab, source
        self.folders = {entity: self.export(entity) for entity in ("token", "pool", source.entity)}

    def export(self, entity: str) -> Path:
        """In each file, the backlog's first change is flagged."""
        fields = ", ".join(f"'{column}', {column}" for column in COLUMNS[entity])
        block = '"block$"' if entity == "swap" else "1"
        changes = (CHANGES if entity == "stake" else INSERTS).format(entity=entity, fields=fields, block=block)
        sql = f"select block, hashtext(id), line::text from ({changes}) c (block, id, line) order by block"
        parts: list[list[str]] = [[] for _ in range(PARALLELISM)]
        flagged = set()
        for number, hashed, text in self.source.database.connection.execute(sql):
            part, line = hashed % PARALLELISM, text.replace(" ", "")
            if number >= self.source.first_update and part not in flagged:
                flagged.add(part)
                line = line.replace('{"id"', '{"flag":true,"id"', 1)
            parts[part].append(f"{line}\n")
        folder = self.lab.path(entity)
        folder.mkdir()
        for part, lines in enumerate(parts):
            (folder / f"{part}.json").write_text("".join(lines))
        return folder

    def job(self, query: Query, backend: str, sink: str) -> Path:
        statements = [f"SET '{key}' = '{value}'" for key, value in {**SETTINGS, "state.backend.type": backend}.items()]
        for entity in query.entities:
            columns = ", ".join(f"{name} {kind} NOT NULL" for name, kind in COLUMNS[entity].items())
            statements += [
                f"""CREATE TABLE {entity}_changes ({columns}, flag BOOLEAN, PRIMARY KEY (id) NOT ENFORCED) WITH (
                    'connector' = 'filesystem', 'path' = '{self.folders[entity]}',
                    'format' = '{"debezium-json" if entity == "stake" else "json"}')""",
                f"CREATE VIEW {entity} AS SELECT {', '.join(COLUMNS[entity])} FROM {entity}_changes WHERE mark(flag)",
            ]
        # With a key, Flink may leave out each update's old row. The check needs those.
        key = f", PRIMARY KEY ({query.key}) NOT ENFORCED" if sink == "blackhole" else ""
        statements += [
            f"CREATE TABLE answer ({query.columns}{key}) WITH ('connector' = '{sink}')",
            f"INSERT INTO answer {query.sql}",
        ]
        file = self.lab.path("job").with_suffix(".sql")
        file.write_text("".join(f"{statement};\n" for statement in statements))
        return file

    def run(self, query: Query, labels: list[str]) -> Iterator[tuple[str, Cost]]:
        """In one JVM: a job whose answer is checked, which also warms it up, then a timed one for each label."""
        jobs = [self.job(query, "hashmap", "print"), *(self.job(query, BACKENDS[it], "blackhole") for it in labels)]
        process = self.lab.serve("flink", self.lab.path("flink"), *jobs, env={"FLINK_JAVA_OPTIONS": JAVA_OPTIONS})
        if process.child.wait() != 0:
            raise process.failure()
        output = process.log.read_text()
        self.check(query, output)
        costs, marks = [], []
        for event, wall, cpu in re.findall(r"^(mark|end) (\d+) (\d+)$", output, re.MULTILINE):
            if event == "mark":
                marks.append((int(wall), int(cpu)))
            else:
                start, cpu_before = map(mean, zip(*marks, strict=True))
                costs.append(Cost((int(wall) - start) / 1e9, (int(cpu) - cpu_before) / 1e9))
                marks.clear()
        return zip(labels, costs[1:], strict=True)

    def check(self, query: Query, output: str) -> None:
        rows: Counter[str] = Counter()
        for sign, row in re.findall(r"^(?:\d+> )?([+-])[IUD]\[(.*)\]$", output, re.MULTILINE):
            rows[row] += 1 if sign == "+" else -1
        sql = f"select array_to_string(array[{query.column_names.replace(',', '::text,')}::text], ', ', 'null')"
        rows.subtract(row for (row,) in self.source.database.connection.execute(f"{sql} from ({query.sql}) q"))
        if wrong := [(row, count) for row, count in rows.items() if count]:
            raise Failure(f"Flink's {query.name} is wrong in {len(wrong)} rows, such as {wrong[0]}")

"""A topic in Avro, with the tests' stand-in for a registry, and Confluent's client as its reader."""

import json
import subprocess

from .lab import ROOT, Lab, Server, free_port, install
from .source import Source
from .targets import Topic

PYTHON, SUPPORT = ROOT / ".tools/avro/bin/python", ROOT / "tests/e2e/support"
USER, PASSWORD = "bench", "secret"


class AvroTopic(Topic):
    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        install("avro")
        port = free_port()
        registry = Server(lab.start("registry", PYTHON, SUPPORT / "registry.py", port, f"{USER}:{PASSWORD}"), port)
        self.registry = f"http://{registry.address}"
        login = {"schemaRegistryUrl": self.registry, "schemaRegistryUsername": USER, "schemaRegistryPassword": PASSWORD}
        self.secret = json.dumps(json.loads(self.secret) | login)

    def sink(self, deployment: int) -> dict[str, object]:
        return super().sink(deployment) | {"data_format": "avro"}

    def check(self, source: Source, where: str = "true") -> None:
        places = (self.lab.kafka.address, self.registry, f"{USER}:{PASSWORD}", self.topic)
        [records] = json.loads(subprocess.check_output([PYTHON, SUPPORT / "avro_records.py", *places]))
        source.expect_updates((row["vid"], row["fee_growth"]) for _, row in records)

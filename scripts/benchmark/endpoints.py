"""SQS and a handler as targets. Their own rate is that at which they take requests made beforehand."""

import json
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from .lab import Failure, Lab, Server, free_port, http
from .source import Source
from .stores import Store


def post_all(server: Server, bodies: list[bytes], headers: Mapping[str, str], connections: int) -> list[bytes]:
    """Returns the replies, in no order."""

    def post(share: Iterable[bytes]) -> list[bytes]:
        replies = []
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            for body in share:
                connection.request("POST", "/", body, headers)
                reply = connection.getresponse()
                replies.append(reply.read())
                if reply.status != 200:
                    raise Failure(f"status {reply.status}: {replies[-1][:300]!r}")
        return replies

    with ThreadPoolExecutor(connections) as pool:
        shares = (bodies[n::connections] for n in range(connections))
        return [reply for replies in pool.map(post, shares) for reply in replies]


class Queue(Store):
    """A standard queue: ElasticMQ takes too long to give back a FIFO queue of many groups."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.process, self.secret = lab.sqs.process, "sqs://key:secret@us-east-1"
        self.url = f"http://{lab.sqs.address}/000000000000/{self.name}"
        self.call("CreateQueue", [{"QueueName": self.name}])
        self.requests: list[bytes] = []

    def send(self, action: str, bodies: list[bytes]) -> list[bytes]:
        headers = {"content-type": "application/x-amz-json-1.0", "x-amz-target": f"AmazonSQS.{action}"}
        return post_all(self.lab.sqs, bodies, headers, min(20, len(bodies)))

    def call(self, action: str, inputs: list[dict[str, object]]) -> list[Any]:
        return [json.loads(reply or b"{}") for reply in self.send(action, [json.dumps(i).encode() for i in inputs])]

    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "sqs", "queue_url": self.url, "secret_name": "SINK"}

    def settle(self) -> None:
        self.call("PurgeQueue", [{"QueueUrl": self.url}])

    def check(self, source: Source, where: str = "true") -> None:
        receive = {
            "QueueUrl": self.url,
            "MaxNumberOfMessages": 10,
            "VisibilityTimeout": 3600,
            "MessageAttributeNames": ["All"],
        }
        messages = []
        while found := [m for reply in self.call("ReceiveMessage", [receive] * 100) for m in reply.get("Messages", [])]:
            messages += found
        rows = (json.loads(message["Body"]) for message in messages)
        source.expect_updates((row["vid"], row["fee_growth"]) for row in rows)
        entries = [
            {"Id": str(n % 10), "MessageBody": message["Body"], "MessageAttributes": message["MessageAttributes"]}
            for n, message in enumerate(messages)
        ]
        batches = (entries[n : n + 10] for n in range(0, len(entries), 10))
        self.requests = [json.dumps({"QueueUrl": self.url, "Entries": batch}).encode() for batch in batches]

    def twin(self) -> Store:
        self.settle()
        return Queue(self.lab)

    def copy_over(self, other: Store) -> None:
        own, theirs = (f"/{queue.name}".encode() for queue in (self, other))
        self.send("SendMessageBatch", [request.replace(own, theirs, 1) for request in self.requests])

    def discard(self) -> None:
        self.call("DeleteQueue", [{"QueueUrl": self.url}])


class Handler(Store):
    """In front of `blackhole`."""

    def __init__(self, lab: Lab, server: Server | None = None) -> None:
        super().__init__(lab)
        port, program = free_port(), Path(__file__).with_name("handler.py")
        self.server = server or Server(lab.start("handler", sys.executable, program, port), port)
        self.process, self.url = self.server.process, f"http://{self.server.address}/"
        self.handler = {"type": "handler", "url": self.url, "primary_key": "id", "schema_override": {"label": "string"}}
        self.requests: list[bytes] = []

    def sink(self, deployment: int) -> dict[str, object]:
        return {"type": "blackhole"}

    def settle(self) -> None:
        http(self.url)

    def check(self, source: Source, where: str = "true") -> None:
        self.requests = http(self.url).splitlines()
        source.expect_updates((row["vid"], row["fee_growth"]) for body in self.requests for row in json.loads(body))

    def twin(self) -> Store:
        self.settle()
        return Handler(self.lab, self.server)

    def copy_over(self, other: Store) -> None:
        post_all(self.server, self.requests, {"content-type": "application/json"}, 8)

    def discard(self) -> None:
        self.server.process.stop()

"""The part of ClickHouse's HTTP interface that its Rust client uses, over the embedded engine."""

import importlib
import re
import struct
import sys
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import parse_qsl, urlsplit

# Only the service's own environment has these, so the type checker cannot follow them.
chdb: Any = importlib.import_module("chdb")
lz4: Any = importlib.import_module("lz4.block")

DATA, PORT = f"{sys.argv[1]}?config-file={sys.argv[1]}/config.xml", int(sys.argv[2])
PASSWORD = "graphtap-password"
# Each user's settings, which those of a request override.
PROFILES: dict[str, dict[str, str]] = {
    "graphtap": {},
    "limited": {"limit": "2", "max_partitions_per_insert_block": "2", "use_query_cache": "1", "final": "1"},
}
# A checksum, the method, the size from the method on, and the size uncompressed.
BLOCK_HEADER = struct.Struct("<16sBII")


def decompress(body: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(body):
        _, _, size, full_size = BLOCK_HEADER.unpack_from(body, start)
        end = start + 16 + size
        yield lz4.decompress(body[start + BLOCK_HEADER.size : end], uncompressed_size=full_size)
        start = end


def execute(options: dict[str, str], body: bytes) -> bytes:
    insert = options.pop("query", None)
    output = options.pop("default_format", "TabSeparated")
    blocks = decompress(body) if options.pop("decompress", None) else iter([body])
    with chdb.connect(DATA) as session:
        if options:
            session.query("SET " + ", ".join(f"{name} = '{value}'" for name, value in options.items()))
        if insert is None:
            return bytes(session.query(body.decode(), output).bytes())
        statement, _, data_format = insert.rpartition(" FORMAT ")
        # The engine's streaming insert reports success even when the table refuses the rows.
        with NamedTemporaryFile(dir=sys.argv[1]) as file:
            file.writelines(blocks)
            file.flush()
            session.query(f"{statement} FROM INFILE '{file.name}' FORMAT {data_format}")
        return b""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", "0")))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self) -> None:
        body = self.read_body()
        profile = PROFILES.get(self.headers.get("X-ClickHouse-User", ""))
        if profile is None or self.headers["X-ClickHouse-Key"] != PASSWORD:
            self.reply(403, b"Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)")
            return
        try:
            result = execute(profile | dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True)), body)
        except RuntimeError as error:
            self.reply(500, re.sub(r"^.*?(?=Code: )", "", str(error), count=1).encode())
        else:
            self.reply(200, result)

    def log_message(self, format: str, *args: Any) -> None:
        pass


# The engine lives for as long as one session does.
with chdb.connect(DATA):
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()

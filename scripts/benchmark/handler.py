"""A handler that parses each row and adds a column. GET takes the requests so far, one a line.

Usage: handler.py PORT
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

bodies: list[bytes] = []


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        bodies.append(body)
        self.reply(json.dumps([row | {"label": row["name"].upper()} for row in json.loads(body)]).encode())

    def do_GET(self) -> None:
        taken = b"\n".join(bodies)
        bodies.clear()
        self.reply(taken)

    def reply(self, body: bytes) -> None:
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()

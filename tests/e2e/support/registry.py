"""A stand-in for Confluent's schema registry, at its default level, BACKWARD.

Usage: registry.py PORT USER:PASSWORD
"""

import base64
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker

schemas: list[str] = []
subjects: dict[str, list[str]] = {}


def error(code: int, message: str) -> tuple[int, object]:
    return int(str(code)[:3]), {"error_code": code, "message": message}


def conflicts(subject: str, schema: str) -> list[str]:
    reader = avro.schema.parse(schema)
    writers = map(avro.schema.parse, subjects.get(subject, [])[-1:])
    checks = (ReaderWriterCompatibilityChecker().get_compatibility(reader, old) for old in writers)
    return [message for check in checks for message in check.messages]


def answer(path: list[str], schema: str | None) -> tuple[int, object]:
    match path, schema:
        case ["subjects"], None:
            return 200, list(subjects)
        case ["schemas", "ids", number], None:
            if 0 < int(number) <= len(schemas):
                return 200, {"schema": schemas[int(number) - 1]}
            return error(40403, "Schema not found")
        case ["subjects", subject, "versions"], str(schema):
            if conflicts(subject, schema):
                return error(409, "Schema being registered is incompatible with an earlier schema")
            for known in (schemas, subjects.setdefault(subject, [])):
                if schema not in known:
                    known.append(schema)
            return 200, {"id": schemas.index(schema) + 1}
        case (["subjects", subject] | ["compatibility", "subjects", subject, *_], _) if subject not in subjects:
            return error(40401, f"Subject '{subject}' not found.")
        case ["subjects", subject], str(schema):
            if schema in subjects[subject]:
                return 200, {"subject": subject, "id": schemas.index(schema) + 1, "schema": schema}
            return error(40403, "Schema not found")
        case ["compatibility", "subjects", subject, "versions", "latest"], str(schema):
            messages = conflicts(subject, schema)
            return 200, {"is_compatible": not messages, "messages": messages}
    return error(404, "HTTP 404 Not Found")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.reply(None)

    def do_POST(self) -> None:
        self.reply(json.loads(self.rfile.read(int(self.headers["content-length"])))["schema"])

    def reply(self, schema: str | None) -> None:
        if self.headers["authorization"] == "Basic " + base64.b64encode(sys.argv[2].encode()).decode():
            status, body = answer(self.path.split("?")[0].strip("/").split("/"), schema)
        else:
            status, body = error(401, "Unauthorized")
        self.send_response(status)
        self.send_header("content-type", "application/vnd.schemaregistry.v1+json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()

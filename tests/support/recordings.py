"""Recordings of a real Nomad, and a loopback server that answers from one."""

import gzip
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.programs import ROOT

FOLDER = ROOT / "tests/recordings/nomad"
NAMES = sorted(path.name for path in FOLDER.iterdir() if path.is_dir())


def stream_of(name):
    return gzip.decompress((FOLDER / name / "stream.ndjson.gz").read_bytes()).splitlines(keepends=True)


def expected_of(name):
    return json.loads((FOLDER / name / "expected.json").read_text())


def assert_shows(expected, waits, nodes):
    """Takes rows of the API."""
    counts, summaries = Counter(), {}
    for wait in waits:
        key = wait["namespace"], wait["job"], wait["name"], wait["reason"]
        counts[key] += wait["count"]
        summaries.setdefault(key, []).append(wait["summary"].lower())
    wanted = {(w["namespace"], w["job"], w["name"], w["reason"]): w for w in expected["waits"]}
    assert dict(counts) == {key: wait["count"] or counts.get(key) for key, wait in wanted.items()}
    for key, wait in wanted.items():
        assert all(word.lower() in summary for word in wait["mentions"] for summary in summaries[key]), summaries[key]
    assert {n["name"]: {k: n[k] for k in ("starting", "held", "running")} for n in nodes} == expected["nodes"]


class Recorded(ThreadingHTTPServer):
    """Nomad as it was at the end of a recording. `send` writes to the open streams, and `cut` closes them."""

    def __init__(self, name, buffer=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lists = json.loads(gzip.decompress((FOLDER / name / "snapshot.json.gz").read_bytes()))
        self.buffer, self.streams, self.requests = list(buffer), [], []
        self.objects, self.index = {}, 0
        for line in map(json.loads, stream_of(name)):
            for event in line.get("Events", ()):
                self.index = event["Index"]
                if event["Topic"] in ("Job", "Node"):
                    thing = event["Payload"][event["Topic"]]
                    self.objects[f"{event['Topic'].lower()}/{thing['ID']}", thing.get("Namespace")] = thing
        if (single := FOLDER / name / "objects.json.gz").exists():
            answers = json.loads(gzip.decompress(single.read_bytes()))
            self.objects |= {(route, namespace): answer for route, namespace, answer in answers}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.cut()
        self.shutdown()
        self.server_close()

    def send(self, data):
        for handler in self.streams:
            handler.wfile.write(data)

    def cut(self):
        while self.streams:
            self.streams.pop().done.set()

    def handle_error(self, request, address):
        pass


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        route, query = unquote(url.path).removeprefix("/v1/"), dict(parse_qsl(url.query))
        self.server.requests.append(route)
        if route == "event/stream":
            self.done = threading.Event()
            self.answer(200, b"{}\n" + b"".join(self.server.buffer))
            self.server.streams.append(self)
            self.done.wait()
        elif route in self.server.lists:
            rows, start = self.server.lists[route], int(query.get("next_token", 0))
            end = start + int(query.get("per_page", len(rows)))
            more = {"X-Nomad-NextToken": end} if end < len(rows) else {}
            self.answer(200, json.dumps(rows[start:end]).encode(), {"X-Nomad-Index": self.server.index, **more})
        elif thing := self.server.objects.get((route, query.get("namespace"))):
            self.answer(200, json.dumps(thing).encode())
        else:
            self.answer(404, b"Unknown allocation")

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

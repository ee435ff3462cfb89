"""Serves a recording on loopback as Concourse would.

By hand: `python -m tests.support.concourse RECORDING [PORT]`, where Enter moves to the next moment.
Sign in as whywait, password whywait. Bodies are the recorded ones, with times moved so that the last moment is now.
"""

import base64
import gzip
import json
import os
import re
import select
import struct
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, cycle
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

RECORDINGS = Path(__file__).resolve().parents[1] / "recordings" / "concourse"
RECORDED_URL = "http://127.0.0.1:8080"
SCOPES = {"openid", "profile", "email", "federated:id", "groups"}
END = "event: end\ndata"
TIMES = re.compile(r'"(time|start_time|end_time|reap_time|last_checked|last_updated|paused_at)":(\d{10})')
EMPTY_WITHOUT_TOKEN = {f"/api/v1/{name}" for name in ("builds", "jobs", "pipelines", "resources", "teams")}
JSON, TEXT = [("Content-Type", "application/json")], [("Content-Type", "text/plain; charset=utf-8")]


def route(url):
    """A path with its instance vars, however they were spelled."""
    parts, instance = urlsplit(url), {}
    for key, value in parse_qsl(parts.query):
        if key == "vars":
            instance.update(json.loads(value))
        elif key.startswith("vars."):
            *parents, leaf = key.split(".")[1:]
            node = instance
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = json.loads(value)
    return unquote(parts.path), json.dumps(instance, sort_keys=True)


def page(builds, low, high, limit):
    """One page, and the bounds of its older and newer neighbours. Rows sort by original build but filter by own id."""
    ordered = sorted(builds, key=lambda b: (b.get("rerun_of", b)["id"], b["id"]))
    rows = [b for b in ordered if (low is None or low <= b["id"]) and (high is None or b["id"] <= high)]
    rows = rows[::-1][:limit] if low is None else rows[:limit][::-1] if high is None else rows[:limit]
    older = [b["id"] for b in ordered if rows and b["id"] < rows[-1]["id"]]
    newer = [b["id"] for b in ordered if rows and b["id"] > rows[0]["id"]]
    return rows, [("to", i, "next") for i in older[-1:]] + [("from", i, "previous") for i in newer[:1]]


class Replay(ThreadingHTTPServer):
    """Set `moment` to move in time. `requests` lists what was asked, and `streams` holds those left open.

    With `lossy` set, an open stream misses the first of each batch of new events, as a real one sometimes does.
    """

    lossy = False
    tick = 50  # Milliseconds between an open stream's looks for new events.
    request_queue_size = 1024

    def __init__(self, folder, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.moments = json.loads(gzip.decompress((RECORDINGS / folder / "moments.json.gz").read_bytes()))
        shift = int(time.time()) - self.moments[-1]["time"]
        for moment in self.moments:
            moment["replies"] = {route(url): reply for url, reply in moment["replies"].items()}
            for reply in filter(None, moment["replies"].values()):
                reply["body"] = TIMES.sub(lambda m: f'"{m[1]}":{int(m[2]) + shift}', reply["body"]).replace(
                    RECORDED_URL, self.url
                )
        self.moment, self.cuts, self.tokens, self.requests, self.streams = 0, 0, set(), [], set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut_streams()
        self.shutdown()
        self.server_close()

    def cut_streams(self):
        self.cuts += 1

    def expire_tokens(self):
        self.tokens.clear()

    def recorded(self, url):
        """None is a stream that has sent nothing yet."""
        return self.moments[self.moment]["replies"].get(route(url), {"status": 404, "headers": [], "body": ""})

    def body(self, url, moment=None):
        return json.loads(self.moments[self.moment if moment is None else moment]["replies"][route(url)]["body"])

    def answer(self, url, body="", status=200, headers=(), moment=None):
        """Puts another reply in the place of a recorded one. A body that is not text is sent as JSON."""
        reply = {"status": status, "headers": headers, "body": body if isinstance(body, str) else json.dumps(body)}
        self.moments[self.moment if moment is None else moment]["replies"][route(url)] = reply

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.server.requests.append(self.path)
        form = dict(parse_qsl(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()))
        if self.path != "/sky/issuer/token":
            return self.send(403, TEXT, "forbidden")
        if self.headers["Authorization"] != "Basic Zmx5OlpteDU=" and (
            form.get("client_id"),
            form.get("client_secret"),
        ) != ("fly", "Zmx5"):
            return self.send(401, JSON, '{"error":"invalid_client"}')
        if form.get("grant_type") != "password" or not set(form.get("scope", "").split()) >= SCOPES:
            return self.send(
                400,
                JSON,
                '{"error":"invalid_request","error_description":"Ask for the grant and the scopes that fly does"}',
            )
        if (form.get("username"), form.get("password")) != ("whywait", "whywait"):
            return self.send(401, JSON, '{"error":"access_denied","error_description":"Invalid username or password"}')
        token = base64.b64encode(os.urandom(20) + struct.pack("<Q", int(time.time()) + 86400)).decode().rstrip("=")
        self.server.tokens.add(token)
        return self.send(
            200,
            JSON,
            json.dumps(
                {"access_token": token, "token_type": "bearer", "expires_in": 86399, "id_token": "not-a-bearer"}
            ),
        )

    def do_GET(self):
        self.server.requests.append(self.path)
        path, query = urlsplit(self.path)[2:4]
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        if not scheme and path in EMPTY_WITHOUT_TOKEN:
            return self.send(200, JSON, "[]\n")
        if (scheme or path != "/api/v1/info") and not (scheme.lower() == "bearer" and token in self.server.tokens):
            return self.send(401, TEXT, "not authorized")
        try:
            reply = self.server.recorded(self.path)
        except json.JSONDecodeError:
            return self.send(400, [], "")
        if path.endswith("/events") and (reply is None or reply["status"] == 200):
            return self.stream()
        if path.endswith("/builds") and reply["status"] == 200:
            return self.list_builds(path, dict(parse_qsl(query)), json.loads(reply["body"]) or [])
        return self.send(reply["status"], reply["headers"], reply["body"])

    def list_builds(self, path, query, builds):
        low, high = (int(query[bound]) if bound in query else None for bound in ("from", "to"))
        limit = int(query.get("limit", 0)) or 100
        if (low or 0) < 0 or (high is not None and high < (low or 0)):
            return self.send(500 if path == "/api/v1/builds" else 404, [], "")
        rows, neighbours = page(builds, low, high, limit)
        instance = "".join("&" + part for part in urlsplit(self.path).query.split("&") if part.startswith("vars"))
        links = [
            ("Link", f'<{self.server.url}{path}?{bound}={i}&limit={limit}{instance}>; rel="{rel}"')
            for bound, i, rel in neighbours
        ]
        return self.send(200, JSON + links, json.dumps(rows))

    def stream(self):
        """Like Concourse: no headers before the first event, no keep-alives, and never the first to close."""
        last = self.headers["Last-Event-ID"]
        if last and not last.isdecimal():
            self.send(400, [], "")
            return
        position = int(last) + 1 if last else 0
        cuts, opened_at, ids = self.server.cuts, self.server.moment, count(position)
        began = ended = False
        self.close_connection = True
        hung_up = select.poll()
        hung_up.register(self.connection, select.POLLIN)
        self.server.streams.add(self)
        try:
            while cuts == self.server.cuts:
                reply = self.server.recorded(self.path)
                body = reply["body"] if reply and reply["status"] == 200 and not ended else ""
                events = re.findall(r"^data: .*", body, re.MULTILINE)[position:]
                position += len(events)
                if self.server.lossy and self.server.moment != opened_at and len(events) > 1:
                    del events[0]
                frames = [f"event: event\n{data}" for data in events]
                if body.endswith(END + "\n\n"):
                    frames.append(END)
                    ended = True
                if frames and not began:
                    self.begin(200, [*reply["headers"], ("Transfer-Encoding", "chunked")])
                    began = True
                for frame in frames:
                    data = f"id: {next(ids)}\n{frame}\n\n".encode()
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
                if hung_up.poll(self.server.tick):
                    return
        finally:
            self.server.streams.discard(self)

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def send(self, status, headers, body):
        self.begin(status, [*headers, ("Content-Length", len(body.encode()))])
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def crowd(replay, size):
    """Replaces the present moment's builds with `size` copies of its started ones, under ids and names of their own."""
    started = [build for build in replay.body("/api/v1/builds") if build["status"] == "started"]
    builds = []
    for number, build in zip(range(1000, 1000 + size), cycle(started)):
        builds.append(build | {"id": number, "name": str(number)})
        for leaf in ("plan", "events"):
            replay.answer(f"/api/v1/builds/{number}/{leaf}", **replay.recorded(f"/api/v1/builds/{build['id']}/{leaf}"))
    replay.answer("/api/v1/builds", builds)
    replay.tick = 2000


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with Replay(sys.argv[1], *map(int, sys.argv[2:3])) as replay:
        print(f"CONCOURSE_URL={replay.url} CONCOURSE_USERNAME=whywait CONCOURSE_PASSWORD=whywait")
        for number, moment in enumerate(replay.moments):
            replay.moment = number
            print(f"moment {replay.moment}: {moment['label']}", flush=True)
            if not sys.stdin.readline():
                break
        threading.Event().wait()

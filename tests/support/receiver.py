"""A real webhook receiver on loopback, which a test can make misbehave."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Message(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def json(self):
        return json.loads(self.body)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        message = Message(self.path, headers, self.rfile.read(int(headers["content-length"])))
        behave = self.server.behaviours.get(self.path, answer())
        self.server.heard.append(message)
        with suppress(ConnectionError):
            behave(self)

    def log_message(self, *_):
        pass


def answer(status=200, body=b"ok", **headers):
    def behave(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(body)

    return behave


def hang(handler):
    handler.server.closing.wait()


def endless(start, piece, pause=0):
    def behave(handler):
        handler.wfile.write(start)
        while not handler.server.closing.wait(pause):
            handler.wfile.write(piece)

    return behave


class Receiver(ThreadingHTTPServer):
    """Use it in a `with`. `behaviours` maps a path to `answer(...)`, `hang` or `endless(...)`; others get 200."""

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heard, self.behaviours, self.closing = [], {}, threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def at(self, path):
        return [message for message in self.heard if message.path == path]

"""A real webhook receiver on loopback, which a test can make misbehave."""

import json
import threading
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519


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


def certificate_for(name, path):
    private = ed25519.Ed25519PrivateKey.generate()
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    span = datetime(2000, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
    draft = x509.CertificateBuilder(subject, subject, private.public_key(), 1, *span)
    signed = draft.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False).sign(private, None)
    pem = serialization.Encoding.PEM
    secret = private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + signed.public_bytes(pem))
    return path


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

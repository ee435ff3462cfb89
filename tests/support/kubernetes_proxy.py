"""A loopback proxy in front of a real API server, through which a test makes chosen requests go wrong."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx

from dashboard.sources.base import Settings
from tests.support.programs import free_port


class ProxiedRequest(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path)
        self.route, self.query = parts.path, dict(parse_qsl(parts.query))
        self.watch = "watch" in self.query
        self.server.requests.append(self)
        with suppress(OSError, httpx.HTTPError):
            if not self.server.fault(self):
                self.forward()

    def answer(self, code, body=b"", **headers):
        self.send_response(code)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())
        return True

    def forward(self, edit=lambda line: line):
        headers = {"Authorization": self.headers["Authorization"]}
        with self.server.lab.http.stream("GET", self.route, params=self.query, headers=headers) as reply:
            self.answer(reply.status_code)
            for line in reply.iter_lines():
                self.wfile.write(edit(line).encode() + b"\n")
        return True

    def hang(self):
        self.answer(200)
        return self.server.closing.wait()

    def log_message(self, *_):
        pass


class FaultyProxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, lab):
        super().__init__(("127.0.0.1", free_port()), ProxiedRequest)
        self.lab, self.requests, self.closing = lab, [], threading.Event()
        self.fault = lambda request: False  # This returns true if it has answered the request.
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.kubeconfig = lab.kubeconfig_for(
            {"token": lab.reader_token}, server=self.url, **{"certificate-authority": ""}
        )
        self.settings = Settings(self.url, {"kubeconfig": self.kubeconfig})
        threading.Thread(target=self.serve_forever, args=[0.05]).start()

    def fail_once(self, when, fault):
        def first_only(request):
            if not when(request):
                return False
            self.fault = lambda request: False
            return fault(request)

        self.fault = first_only

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

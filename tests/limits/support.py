import json
import socket


def granted(*, node):
    """Returns what `Caller.ask` gives for a granted slot."""
    return node


def in_line(*, position):
    """Returns what `Caller.ask` gives for a request that must wait."""
    return position


class Caller:
    """Uses one source's gate through an in-process client."""

    def __init__(self, client, source):
        self.client, self.source = client, source

    def post(self, route, **body):
        return self.client.post(f"/api/v1/{route}", {"source": self.source.name} | body, "application/json")

    def limit(self, kind="active", per="node", **more):
        reply = self.post("limits/", kind=kind, per=per, **more)
        assert reply.status_code == 201, reply.content
        return reply.json()["id"]

    def ask(self, allocation, node=None, job="build", name="g", **more):
        """The node when it is granted, and otherwise the position."""
        reply = self.post("gate/acquire/?wait=0", allocation=allocation, node=node, job=job, name=name, **more)
        self.last = reply.json()
        return self.last[{200: "node", 202: "position"}[reply.status_code]]

    def release(self, allocation):
        return self.post("gate/release/", allocation=allocation).json()["released"]

    def stage(self, allocation):
        return self.source.ticket_set.filter(allocation=allocation).latest("id").stage


def open_request(product, token, allocation, name=None):
    """A socket on which an acquire has been sent, and not yet answered."""
    body = json.dumps({"job": "crowd", "name": name or allocation, "allocation": allocation, "node": "n1"})
    head = f"POST /api/v1/gate/acquire/?wait=3000 HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {token}\r\n"
    caller = socket.create_connection(("127.0.0.1", product.port))
    caller.sendall(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return caller

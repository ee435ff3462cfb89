"""Pushed events for tests. Times are seconds after START, an hour ago."""

import json
import time

START = int(time.time()) - 3600


def event(kind, at, **fields):
    return {"type": kind, "time": START + at, **fields}


def seen(at, node="n1", **fields):
    return event("node.seen", at, node=node, **fields)


def waiting(at, name="1", **fields):
    return event("work.waiting", at, **{"job": "build", "name": name} | fields)


def work_ended(at, name="1"):
    return event("work.ended", at, job="build", name=name)


def placed(at, allocation="a", node="n1", name="1"):
    return event("allocation.placed", at, job="build", name=name, allocation=allocation, node=node)


def started(at, *arguments, **fields):
    return placed(at, *arguments, **fields) | {"type": "allocation.started"}


def ended(at, allocation="a", node="n1", name="1", outcome="succeeded", **fields):
    return placed(at, allocation, node, name) | {"type": "allocation.ended", "outcome": outcome} | fields


def lines(*events):
    return "".join(json.dumps(event) + "\n" for event in events)


def push(client, *events):
    reply = client.post("/api/v1/events/", lines(*events), "application/x-ndjson")
    assert (reply.status_code, reply.json()) == (200, {"accepted": len(events)})

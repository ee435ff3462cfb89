"""The commands print an estimate, and print it again only when it has really moved."""

import time

import httpx

from dashboard.client import gate, why
from dashboard.common.moments import rfc3339


def estimate(seconds):
    times = {"p50": rfc3339(time.time() + seconds), "p90": rfc3339(time.time() + 2 * seconds)}
    return times | {"ahead": 2, "basis": "Based on a test.", "scored": 40, "within_p90": 0.9}


def test_a_waiter_at_the_gate_prints_each_real_change():
    waiting = {"position": 3, "summary": "Waiting."}
    replies = [waiting, *(waiting | {"estimate": estimate(seconds)} for seconds in (240, 250, 600))]

    def serve(request):
        return httpx.Response(202, json=replies.pop(0)) if replies else httpx.Response(200, json={"node": None})

    link, said = gate.ServerConnection(), []
    link.client = httpx.Client(base_url="http://127.0.0.1/", transport=httpx.MockTransport(serve))
    gate.Slot(link, {"allocation": "a"}).acquire(said.append)
    starts = [line.partition(";")[0] for line in said]
    assert starts == ["Waiting.", "Likely to start in about 4 min", "Likely to start in about 10 min"]
    assert said[1].endswith(
        "2 copies are ahead. Based on a test. The later time held for 90% of the last 40 estimates."
    )


def test_watching_prints_again_when_an_estimate_appears_or_moves():
    none, soon, same, late = ({"waits": [{"id": 1, "estimate": s and estimate(s)}]} for s in (None, 100, 105, 300))
    assert [why.estimates_moved(*pair) for pair in ((none, none), (none, soon), (soon, same), (soon, late))] == [
        False,
        True,
        False,
        True,
    ]

"""The client tells a slow server from an absent one."""

import httpx
import pytest

from dashboard.client import gate


def acquire(*replies):
    """Returns the read timeout of each request, and what the client said."""
    remaining, timeouts, said = list(replies), [], []

    def serve(request):
        timeouts.append(request.extensions["timeout"]["read"])
        if isinstance(reply := remaining.pop(0), Exception):
            raise reply
        return httpx.Response(reply, json={"node": None})

    link = gate.ServerConnection()
    link.client = httpx.Client(base_url="http://127.0.0.1/", transport=httpx.MockTransport(serve))
    gate.Slot(link, {"allocation": "a"}).acquire(said.append)
    return timeouts, said


@pytest.mark.parametrize("slow", [httpx.ReadTimeout("timed out"), 504])
def test_a_first_ask_that_times_out_is_tried_again_with_more_patience(slow):
    timeouts, [notice] = acquire(slow, 200)
    assert timeouts == [gate.TIMEOUT, gate.RESTART]
    assert notice.endswith("Asking again.")


@pytest.mark.parametrize("absent", [httpx.ConnectError("refused"), httpx.ConnectTimeout("timed out"), 502])
def test_an_absent_server_opens_the_gate_at_once(absent):
    with pytest.raises(gate.GateError):
        acquire(absent, 200)

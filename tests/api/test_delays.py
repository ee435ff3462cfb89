import pytest

from dashboard import facts
from dashboard.common.moments import rfc3339
from dashboard.delays.models import DAY
from dashboard.ledger.models import Source
from tests.support.delays import measured, ran
from tests.support.facts import T, key, node

NOTHING = {"count": 0, "p50": None, "p95": None, "p99": None, "max": None}


def total(client, **filters):
    return client.get("/api/v1/delays/", filters).json()["total"]


def test_without_samples_every_figure_is_null(api):
    assert api.get("/api/v1/delays/").json() == dict.fromkeys(("queued", "held", "starting", "total"), NOTHING)


def test_filters_narrow_the_samples(api, source):
    child = key("report/dispatch-1", namespace="team")
    measured(
        source,
        node("n2", pool="gpu"),
        facts.Work(child, T, parent="report"),
        ran("a", 0, 1),
        ran("b", 0, 2, work=child),
        ran("c", 0, 3, node="n2"),
        ran("old", -2 * DAY, -2 * DAY + 4),
    )
    assert total(api) == {"count": 3, "p50": 2, "p95": 3, "p99": 3, "max": 3}
    for filters, longest in [
        ({"job": "report"}, 2),
        ({"job": "report/dispatch-1"}, 2),
        ({"namespace": "team", "source": "ci"}, 2),
        ({"pool": "gpu"}, 3),
        ({"node": "n2"}, 3),
        ({"until": rfc3339(T - DAY)}, 4),
        ({"since": rfc3339(T + 1), "until": rfc3339(T + 2)}, 1),
    ]:
        assert (total(api, **filters)["count"], total(api, **filters)["max"]) == (1, longest), filters
    assert total(api, since=rfc3339(T - 3 * DAY))["count"] == 4
    assert total(api, job="nobody") == NOTHING


@pytest.mark.parametrize("spelling", ["{}Z", "{}z", "{}+00:00", "{} 00:00", "{}.000 0000", " {} ", "unix"])
def test_a_time_is_read_however_it_is_spelt(api, source, spelling):
    measured(source, ran("a", 0, 1), ran("b", 0, 2))
    since = f"{T + 2}" if spelling == "unix" else spelling.format(rfc3339(T + 2)[:-1])
    assert total(api, since=since)["count"] == 1


@pytest.mark.parametrize(
    "filters",
    [
        {"since": "yesterday"},
        {"since": "NaN"},
        {"until": "9" * 30},
        {"until": "0001-01-01T00:00:00+14:00"},
        {"since": "2030-01-02T00:00:00Z", "until": "2030-01-01T00:00:00Z"},
        {"source": "typo"},
    ],
)
def test_a_bad_filter_is_named(api, filters):
    reply = api.get("/api/v1/delays/", filters)
    assert (reply.status_code, list(reply.json())) == (400, list(filters)[:1])


def test_a_bound_token_sees_only_its_source(client_with, source):
    other = Source.objects.create(name="other", kind="pushed")
    measured(other, ran("a", 0, 1))
    client = client_with("read", source=source)
    assert total(client) == NOTHING
    assert client.get("/api/v1/delays/?source=other").status_code == 400
    assert client_with("gate").get("/api/v1/delays/").status_code == 403

"""A list's filters also apply to the routes of one row."""

import pytest

from dashboard.ingest import ingest
from tests.retention.support import failure
from tests.support.facts import allocation, node, queue

JSON = "application/json"
SETTINGS = {
    "limits": {"kind": "active", "per": "source", "max": 2},
    "retention": {"keep_failed_for": 86400},
    "silences": {"duration": 60},
}


@pytest.mark.parametrize("route", ["waits", "work", "nodes", "allocations", "failures"])
def test_a_row_is_shown_only_if_it_matches_the_filters(api, source, route):
    ingest(source.pk, [node(), queue(0), allocation("a", 4), failure("b")])
    url = f"/api/v1/{route}/{api.get(f'/api/v1/{route}/').json()['results'][0]['id']}/"
    assert api.get(f"{url}?source=ci").status_code == 200
    assert api.get(f"{url}?source=").status_code == 200
    assert api.get(f"{url}?source=other").status_code == 404


@pytest.mark.parametrize(("route", "body"), SETTINGS.items())
def test_a_setting_is_changed_or_deleted_only_if_it_matches_the_filters(api, source, route, body):
    made = api.post(f"/api/v1/{route}/", body | {"source": "ci"}, JSON).json()
    url = f"/api/v1/{route}/{made['id']}/"
    assert api.patch(f"{url}?source=other", body, JSON).status_code == 404
    assert api.delete(f"{url}?source=other").status_code == 404
    assert api.get(url).json() == made
    assert api.delete(f"{url}?source=ci").status_code == 204


def test_a_search_applies_to_one_row_and_a_bad_filter_is_named(api, source):
    ingest(source.pk, [queue(0)])
    [wait] = api.get("/api/v1/waits/").json()["results"]
    url = f"/api/v1/waits/{wait['id']}/"
    assert api.get(url, {"q": wait["job"], "open": "true"}).status_code == 200
    assert api.get(url, {"q": "something else"}).status_code == 404
    refused = api.get(url, {"open": "maybe"})
    assert (refused.status_code, list(refused.json())) == (400, ["open"])

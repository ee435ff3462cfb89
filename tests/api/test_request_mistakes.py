"""Small mistakes in a request must not pass for success."""

import pytest

SETTINGS = {
    "limits": {"source": "ci", "kind": "active", "per": "node", "max": 1},
    "retention": {"keep_failed_for": 60},
    "alert-rules": {"name": "Stuck", "kind": "wait_age", "threshold": 60},
    "silences": {"duration": 60},
}


@pytest.mark.parametrize(("route", "body"), SETTINGS.items())
def test_a_misspelt_filter_is_refused_and_what_was_read_can_be_written_back(api, source, route, body):
    url = f"/api/v1/{route}/"
    before = api.get(url).json()
    refused = api.post(url, body | {"pol": "gpu"}, "application/json")
    assert (refused.status_code, list(refused.json())) == (400, ["pol"])
    assert api.get(url).json() == before
    made = api.post(url, body, "application/json").json()
    assert api.put(f"{url}{made['id']}/", made, "application/json").status_code == 200


def test_a_post_without_the_last_slash_is_repeated_as_a_post(api, source):
    reply = api.post("/api/v1/limits", SETTINGS["limits"], "application/json", follow=True)
    assert (reply.redirect_chain, reply.status_code) == ([("/api/v1/limits/", 308)], 201)

"""The gate and boosts do not apply to Kubernetes, and watched limits do."""

import pytest
from django.core.exceptions import ValidationError

from dashboard.boosts.models import Maximum
from dashboard.limits.models import Ticket
from tests.support.following import add_source

pytestmark = pytest.mark.one_database
NOT_THERE = "The gate does not apply to Kubernetes"


@pytest.fixture
def cluster(db):
    return add_source("k", "https://cluster.test", "kubernetes")


def test_an_acquire_is_refused_however_the_source_is_named(cluster, api, client_with):
    ask = {"job": "build", "name": "job", "allocation": "a"}
    for client, body in (api, ask | {"source": "k"}), (client_with("gate", source=cluster), ask):
        reply = client.post("/api/v1/gate/acquire/", body, "application/json")
        assert (reply.status_code, NOT_THERE in reply.text) == (400, True)
    assert not Ticket.objects.exists()


def test_a_limit_can_only_be_watched_and_the_pages_say_so(cluster, api, operator):
    limit = {"source": "k", "kind": "active", "per": "pool", "max": 3}
    assert NOT_THERE in api.post("/api/v1/limits/", limit, "application/json").json()["mode"][0]
    assert api.post("/api/v1/limits/", limit | {"mode": "watch"}, "application/json").status_code == 201
    assert NOT_THERE in operator.get("/admin/limits/limit/add/").text
    page = operator.get("/limits/").text
    assert "The gate and CPU boosts do not apply to Kubernetes" in page
    assert "3 active per pool" in page
    assert "asked the gate" not in page


def test_there_is_no_boost(cluster):
    with pytest.raises(ValidationError, match="Only a Nomad source"):
        Maximum(source=cluster).clean()

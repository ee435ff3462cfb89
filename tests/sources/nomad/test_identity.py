"""Workload identities signed here, against keys served from memory. tests/limits/test_nomad.py uses Nomad's own."""

import time
from types import SimpleNamespace

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from dashboard.ingest import ingest
from dashboard.ledger import encryption
from dashboard.ledger.models import Source
from dashboard.sources.nomad import identity
from dashboard.sources.nomad.http import client_options
from tests.support.facts import allocation, node

KEY, OTHER_KEY = (rsa.generate_private_key(65537, 2048) for _ in range(2))


def signed(key=KEY, kid="one", algorithm="RS256", **changes):
    claims = {"aud": "whywait", "exp": time.time() + 3600, "nomad_namespace": "default", "nomad_job_id": "build"}
    claims |= {"nomad_allocation_id": "a"} | changes
    return jwt.encode({name: value for name, value in claims.items() if value}, key, algorithm, {"kid": kid})


@pytest.fixture
def nomad(db, monkeypatch, client):
    source = Source.objects.create(name="nomad", kind="nomad", address="http://127.0.0.1:1")
    ingest(source.pk, [node(), allocation("a", 0)])
    nomad = SimpleNamespace(keys={"one": KEY}, fetches=0, status=200)

    def publish(request):
        nomad.fetches += 1
        own = {"west": OTHER_KEY} if request.url.params.get("region") == "west" else nomad.keys
        keys = [RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": kid} for kid, key in own.items()]
        return httpx.Response(nomad.status, json={"keys": keys})

    def ask(token, source="nomad"):
        return client.post(f"/api/v1/gate/nomad/{source}/?wait=0", headers={"Authorization": f"Bearer {token}"})

    def age(seconds):
        identity.keyrings[source.address, ""].tried_at -= seconds

    def connect(settings):
        options = client_options(settings, httpx.AsyncHTTPTransport)
        return httpx.AsyncClient(
            base_url=settings.address, params=options["params"], transport=httpx.MockTransport(publish)
        )

    monkeypatch.setattr(identity, "connect", connect)
    monkeypatch.setattr(identity, "keyrings", {})
    monkeypatch.setattr(identity, "FETCH_AT_MOST_EVERY", 300)
    nomad.ask, nomad.age = ask, age
    return nomad


def test_a_task_is_granted_as_the_allocation_that_the_ledger_knows(nomad, source):
    assert nomad.ask(signed()).json() == {"node": "n1"}
    assert nomad.ask(signed(nomad_allocation_id="unheard-of")).status_code == 503
    assert [nomad.ask(signed(), name).status_code for name in ("ci", "nowhere")] == [404, 404]


@pytest.mark.parametrize(
    "changes",
    [
        {"aud": "vault.io"},
        {"aud": None},
        {"exp": 1},
        {"nomad_allocation_id": None},
        {"key": OTHER_KEY},
        {"kid": "unknown"},
        {"key": None, "algorithm": "none"},
        {"key": "s" * 32, "algorithm": "HS256"},
    ],
)
def test_any_other_token_is_refused(nomad, changes):
    assert nomad.ask(signed(**changes)).status_code == 401


@pytest.mark.parametrize("token", ["", "ww_token", "a.b.c", "é"])
def test_what_is_no_token_costs_no_fetch(nomad, token):
    assert (nomad.ask(token).status_code, nomad.fetches) == (401, 0)


def test_keys_are_fetched_again_for_a_rotation_but_not_for_every_stranger(nomad):
    assert nomad.ask(signed(kid="one")).status_code == 200
    assert nomad.ask(signed(kid="x")).status_code == 401
    assert nomad.ask(signed(kid="y")).status_code == 401
    assert nomad.ask(signed(kid="one")).status_code == 200
    assert nomad.fetches == 1
    nomad.keys = {"two": OTHER_KEY}
    nomad.age(301)
    assert nomad.ask(signed(OTHER_KEY, "two")).status_code == 200
    assert nomad.ask(signed()).status_code == 401


def test_known_keys_serve_while_nomad_does_not_answer(nomad):
    nomad.ask(signed())
    nomad.status = 500
    nomad.age(3600)
    assert {kid: nomad.ask(signed(kid=kid)).status_code for kid in ("one", "two")} == {"one": 200, "two": 503}
    assert nomad.fetches == 2


def test_two_regions_behind_one_address_keep_their_own_keys(nomad):
    options = encryption.encrypt({"region": "west"})
    west = Source.objects.create(name="west", kind="nomad", address="http://127.0.0.1:1", sealed_options=options)
    ingest(west.pk, [node(), allocation("a", 0)])
    tokens = {"nomad": signed(), "west": signed(OTHER_KEY, "west")}
    for _ in range(2):
        for source in tokens:
            statuses = {signer: nomad.ask(token, source).status_code for signer, token in tokens.items()}
            assert statuses == dict.fromkeys(tokens, 401) | {source: 200}
    assert nomad.fetches == 2

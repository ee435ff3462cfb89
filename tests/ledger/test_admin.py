import time

from dashboard.ledger.models import Source
from dashboard.ledger.sources import adopt_environment
from tests.support.following import add_source
from tests.support.programs import free_port
from tests.support.recordings import Recorded

ADD = "/admin/ledger/source/add/?kind=nomad"


def form(address, **more):
    return {"name": "east", "address": address, "enabled": "on", "keep_logs": "on"} | more


def test_a_token_is_encrypted_never_shown_and_kept_when_left_empty(operator):
    operator.post(ADD, form("http://127.0.0.1:1", token="s3cret-token", region="east"))
    source = Source.objects.get()
    change = f"/admin/ledger/source/{source.pk}/change/"
    assert "s3cret" not in repr(list(Source.objects.values_list())) + operator.get(change).text
    operator.post(change, form("http://127.0.0.1:1", region="west"))
    assert Source.objects.get().settings.options == {"token": "s3cret-token", "region": "west"}
    assert "Enter it again" in operator.post(change, form("http://127.0.0.1:2")).text
    operator.post(change, form("http://127.0.0.1:2", forget_secrets="on"))
    assert Source.objects.get().settings.options == {}


def test_save_and_test_says_what_it_found(operator):
    with Recorded("no_nodes") as nomad:
        assert "It sees 2 nodes" in operator.post(ADD, form(nomad.url, _test="1"), follow=True).text
    reply = operator.post(ADD, form(f"http://127.0.0.1:{free_port()}", name="dead", _test="1"), follow=True)
    assert "Cannot reach Nomad" in reply.text


def test_an_address_must_be_a_plain_url(operator):
    assert "Give an http" in operator.post(ADD, form("nomad:4646")).text
    assert "Leave the user and password out" in operator.post(ADD, form("http://a:b@127.0.0.1")).text


def test_a_password_in_nomad_addr_is_not_stored_with_the_address(db):
    assert adopt_environment({"NOMAD_ADDR": "http://ops:hunter2@127.0.0.1:4646/"}) == {"nomad"}
    source = Source.objects.get()
    assert (source.address, source.settings.options) == ("http://127.0.0.1:4646", {"http_auth": "ops:hunter2"})


def test_a_source_that_nobody_follows_is_stale_on_every_page_and_never_idle(viewer):
    source = add_source("east", "http://127.0.0.1:1")
    Source.objects.filter(pk=source.pk).update(reported_state="live", last_heard_at=time.time() - 20, lease_until=0)
    for path in ("/", "/nodes/", "/limits/", "/failures/", "/delays/", "/alerts/"):
        assert "east is stale" in viewer.get(path).text
    assert "Nothing is waiting" not in viewer.get("/").text
    assert viewer.get("/api/v1/waits/")["Whywait-Stale-Sources"] == "east"

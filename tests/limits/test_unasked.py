"""A gate that does nothing says so: when its task never asks, and when Nomad is too old for it."""

import pytest
from msgspec.structs import replace

from dashboard.ingest import ingest
from dashboard.ledger.models import NodeRecord, Source
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.nodes import node_fact
from tests.limits.support import Caller
from tests.support.facts import T, allocation, node
from tests.support.following import rows


@pytest.fixture
def source(db):
    return Source.objects.create(name="nomad", kind="nomad", address="http://127.0.0.1:1")


def gated(name, reason=None, **times):
    return replace(allocation(name, 1, reason, placed=0, **times), gated=True)


def test_only_a_start_behind_a_gate_task_that_never_asked_is_a_bypass_and_only_once(
    api, operator, source, caplog, django_capture_on_commit_callbacks
):
    gate = Caller(api, source)
    gate.limit(max=1)
    ingest(source.pk, [node(), *(gated(name, "starting") for name in ("asked", "silent", "not-yet"))])
    gate.ask("asked", "n1")
    with django_capture_on_commit_callbacks(execute=True):
        ingest(source.pk, [gated("asked", started=1), gated("silent", started=1), gated("ancient", started=-90_000)])
        ingest(source.pk, [allocation("no-task", 1, None, started=1), gated("stopped", ended=1, outcome="cancelled")])
        page = operator.get("/limits/").text
        ingest(source.pk, [gated("silent", started=1, ended=2, outcome="succeeded")])

    bypasses = rows(api, "gate/tickets", ending="bypassed")
    assert [(row["allocation"], row["never_asked"]) for row in bypasses] == [("silent", True)]
    assert ["--source nomad" in record.getMessage() for record in caplog.records] == [True]
    assert "1 allocation ran the gate's task but never asked" in page
    assert "1 of the last 3 to run asked the gate" in page


def test_an_import_has_no_bypasses(api, source):
    Source.objects.update(frozen_at=T)
    ingest(source.pk, [gated("a", started=1)])
    assert rows(api, "gate/tickets") == []


@pytest.mark.parametrize(
    ("version", "warned"),
    [("1.6.3", True), ("1.4.0+ent", True), ("1.7.0-beta.1", False), ("1.11.3", False), ("", False)],
)
def test_the_pages_say_when_nomad_is_too_old(operator, source, version, warned):
    ingest(source.pk, [node_fact(wire.NomadNode(ID="n1", Attributes={"nomad.version": version}), T)])
    for path in ("/limits/", NodeRecord.objects.get().get_absolute_url()):
        page = operator.get(path).text
        assert ("which need 1.7" in page, "Steering needs 1.5" in page) == (warned, version.startswith("1.4"))

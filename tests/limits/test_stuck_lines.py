"""The verdict of a wait at the gate follows what holds the slots."""

import pytest
from msgspec.structs import replace

from dashboard.facts import BATCH, SERVICE, Claim
from dashboard.ingest import ingest
from dashboard.ledger.models import AutoscaledPool, Source, Tally
from dashboard.limits.tasks import review_stuck_lines
from tests.limits.support import Caller
from tests.support.facts import allocation, key, node, queue
from tests.support.following import rows


@pytest.fixture
def gate(api, source):
    return Caller(api, source)


def ask(gate, source, name, kind, then="starting"):
    placed = replace(allocation(name, 0, work=key(name)), claim=Claim(kind=kind))
    ingest(source.pk, [placed])
    gate.ask(name, "n1", job=name)
    if then != "starting":
        ingest(source.pk, [replace(allocation(name, 1, then, work=key(name)), claim=placed.claim)])


def verdicts(api):
    review_stuck_lines()
    waits = rows(api, "waits", open="true", reason="limit")
    assert {wait["verdict"] for wait in waits} == {t.verdict for t in Tally.objects.filter(reason="limit")}
    return {wait["job"]: wait["verdict"] for wait in waits}


@pytest.mark.parametrize(
    ("limit", "kind", "state", "verdict", "advice"),
    [
        ("active", BATCH, None, "clears", "when the holder ends"),
        ("active", SERVICE, None, "needs_action", "Raise the limit to 2"),
        ("active", BATCH, "template", "needs_action", "1 holder is stuck"),
        ("active", BATCH, "node_unreachable", "unknown", "wait themselves"),
        ("starting", SERVICE, "starting", "clears", "has started"),
    ],
)
def test_a_wait_at_the_gate_is_no_better_off_than_the_holder(gate, api, source, limit, kind, state, verdict, advice):
    gate.limit(kind=limit, max=1)
    ask(gate, source, "first", kind, state)
    ask(gate, source, "second", BATCH)
    assert verdicts(api) == {"second": verdict}
    assert advice in rows(api, "waits", open="true", reason="limit")[0]["advice"]


def test_the_verdict_comes_back_when_the_holder_is_no_longer_stuck(gate, api, source):
    gate.limit(kind="active", max=1)
    ask(gate, source, "first", BATCH, "template")
    ask(gate, source, "second", BATCH)
    assert verdicts(api) == {"second": "needs_action"}
    ingest(source.pk, [allocation("first", 2, None, work=key("first"), started=2)])
    assert verdicts(api) == {"second": "clears"}


def test_nothing_is_promised_behind_an_overdue_holder(gate, api, source):
    gate.limit(kind="active", max=1)
    ask(gate, source, "first", BATCH, None)
    ask(gate, source, "second", BATCH)
    running = allocation("first", 2, None, work=key("first"), started=2)
    ingest(source.pk, [replace(running, claim=Claim(kind=BATCH, overdue=True))])
    assert verdicts(api) == {"second": "unknown"}


def test_nothing_clears_behind_a_service_that_will_take_the_last_slot(gate, api, source):
    gate.limit(kind="active", max=1)
    for name, kind in (("holder", BATCH), ("ahead", BATCH), ("service", SERVICE), ("behind", BATCH)):
        ask(gate, source, name, kind)
    assert verdicts(api) == {"ahead": "clears", "service": "clears", "behind": "needs_action"}


def test_a_cap_of_zero_needs_a_person(gate, api, source):
    ingest(source.pk, [node(max_starting=0)])
    ask(gate, source, "only", BATCH)
    assert verdicts(api) == {"only": "needs_action"}


def test_a_pool_with_no_ready_node_needs_a_person_unless_it_is_autoscaled(gate, api, source):
    ingest(source.pk, [node(pool="gpu", state="down")])
    gate.ask("a", pool="gpu", job="train")
    assert verdicts(api) == {"train": "needs_action"}
    AutoscaledPool.objects.create(source=source, pool="gpu")
    assert verdicts(api) == {"train": "clears"}
    assert "is autoscaled" in rows(api, "waits", open="true")[0]["advice"]


def test_a_build_behind_one_that_is_stuck_at_the_gate_is_stuck_too(api):
    source = Source.objects.create(name="concourse", kind="concourse")
    gate, stuck, running = Caller(api, source), key("deploy", "1"), key("deploy", "0")
    gate.limit(per="source", kind="active", max=1)
    ingest(source.pk, [allocation("step", 0, "template", work=key("holder", "1"))])
    for job in ("holder", "deploy"):
        gate.ask(job, job=job, name="1")
    behind = {"2": (stuck,), "3": (stuck, running)}
    ingest(source.pk, [queue(1, 1, "max_in_flight", key("deploy", name), holders=of) for name, of in behind.items()])

    def answers():
        review_stuck_lines()
        waits = rows(api, "waits", open="true", reason="max_in_flight")
        return {wait["name"]: (wait["verdict"], wait["advice"].count("stuck at whywait's gate")) for wait in waits}

    assert answers() == answers() == {"2": ("needs_action", 1), "3": ("clears", 0)}
    ingest(source.pk, [allocation("step", 2, None, work=key("holder", "1"), started=2)])
    assert answers() == {"2": ("clears", 0), "3": ("clears", 0)}

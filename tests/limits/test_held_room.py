"""Work that is held on Nomad keeps its reservation, which can block other work."""

import pytest
from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.facts import BATCH, SERVICE, Claim, Distinct, Need, Reason, Room, Shape, Verdict
from dashboard.ingest import ingest
from dashboard.ledger.models import AutoscaledPool, Source, Tally
from dashboard.limits.models import Limit
from dashboard.limits.tasks import review_stuck_lines
from tests.limits.support import Caller
from tests.support.facts import T, allocation, key, node
from tests.support.following import rows
from tests.support.people import client_of
from tests.support.teams import member_of


@pytest.fixture
def source(db):
    return Source.objects.create(
        name="nomad", kind="nomad", address="http://127.0.0.1:1", reported_state="live", lease_until=2 * T
    )


@pytest.fixture
def gate(api, source):
    Source.objects.update(last_heard_at=2 * T)
    return Caller(api, source)


def fill(gate, kind=BATCH, **limit):
    """Fills a node with four copies of 500 MB: one of this kind that has the slot, and three held batch copies."""
    gate.limit(max=1, **limit)
    ingest(gate.source.pk, [node(pool="a", shape=Shape(room=Room(cpu=4000, memory=2000)))])
    for name in "abcd":
        placed = replace(
            allocation(name, 0, work=key("crunch")), claim=Claim(Room(memory=500), kind=kind if name == "a" else BATCH)
        )
        ingest(gate.source.pk, [placed])
        gate.ask(name, "n1", job="crunch")


def block(gate, job, memory, count=1, namespace="default", verdict=Verdict.CLEARS, distinct=()):
    need, why = Need(pool="a", room=Room(memory=memory), distinct=distinct), usual(Reason.CAPACITY)
    why = replace(why, verdict=verdict)
    diagnosis = facts.Diagnosis(
        job, T, need, why, nearest=("n1", "n2"), relievable=True, copies_per_node=2000 // memory
    )
    wait = facts.Wait(why, count, pool="a", diagnosis=job)
    ingest(gate.source.pk, [diagnosis, facts.Queue(key(job, namespace=namespace), T, (wait,))])


def blocked(api):
    return {wait["job"]: wait for wait in rows(api, "waits", open="true", reason="capacity")}


def demand(api):
    return [(row["waiting"], row["memory"], row["nodes_wanted"]) for row in rows(api, "demand")]


def test_only_work_that_held_reservations_block_names_the_limit_and_asks_for_no_node(gate, api):
    fill(gate)
    block(gate, "small", 1000)
    assert blocked(api)["small"]["summary"].endswith("held at whywait's own limit of 1 active per node.")
    assert demand(api) == []
    block(gate, "large", 1800)
    assert "whywait" not in blocked(api)["large"]["summary"]
    assert demand(api) == [(1, 1800, 1)]

    assert api.delete(f"/api/v1/limits/{Limit.objects.get().pk}/").status_code == 204
    assert "whywait" not in blocked(api)["small"]["summary"]
    assert demand(api) == [(2, 2800, 2)]


def test_held_room_is_set_against_demand_only_once(gate, api):
    fill(gate)
    block(gate, "one", 500, count=2)
    block(gate, "two", 500, count=6)
    assert demand(api) == [(5, 2500, 2)]


@pytest.mark.parametrize(("per", "wanted"), [("source", []), ("job", []), ("node", [(5, 2500, 2)])])
def test_copies_that_would_only_join_their_jobs_line_ask_for_no_node(gate, api, per, wanted):
    fill(gate, per=per)
    block(gate, "crunch", 500, count=8)
    assert demand(api) == wanted


def test_a_held_copy_still_counts_against_a_distinct_rule(gate, api):
    fill(gate)
    gate.release("a")
    ingest(gate.source.pk, [allocation("a", 0, None, work=key("crunch"), ended=1, outcome="succeeded")])
    block(gate, "one", 500, distinct=(Distinct("", 3, "default", "crunch", None),))
    block(gate, "two", 500, distinct=(Distinct("", 4, "default", "crunch", None),))
    assert {job: "whywait" in wait["summary"] for job, wait in blocked(api).items()} == {"one": False, "two": True}


@pytest.mark.parametrize(("copies", "expected"), [(1, False), (2, True)])
def test_an_autoscaled_pool_expects_a_node_only_if_one_is_asked_for(gate, api, copies, expected):
    def expects_a_node():
        before = blocked(api)["small"]
        review_stuck_lines()
        wait = blocked(api)["small"]
        assert Tally.objects.get(reason="capacity", waits=1).verdict == wait["verdict"]
        assert (wait["verdict"] == "clears") == ("new node joins" in wait["advice"]) == bool(demand(api))
        assert wait["verdict"] == "clears" or before["advice"] == wait["advice"]
        return wait["verdict"] == "clears"

    AutoscaledPool.objects.create(source=gate.source, pool="a", node_within=86400)
    fill(gate)
    block(gate, "small", 1000, count=copies, verdict=Verdict.NEEDS_ACTION)
    assert expects_a_node() is expected
    assert api.delete(f"/api/v1/limits/{Limit.objects.get().pk}/").status_code == 204
    assert expects_a_node()


def test_work_behind_a_stuck_line_needs_a_person_unless_room_will_be_freed_elsewhere(gate, api):
    def reviewed():
        review_stuck_lines()
        wait = blocked(api)["small"]
        assert Tally.objects.get(reason="capacity", waits=1).verdict == wait["verdict"]
        return wait["verdict"], "that line is stuck" in wait["advice"]

    fill(gate, SERVICE)
    block(gate, "small", 1000)
    assert reviewed() == reviewed() == ("needs_action", True)
    assert usual(Reason.CAPACITY).advice not in blocked(api)["small"]["advice"]

    ends = replace(allocation("e", 0, None, node="n2", work=key("e")), claim=Claim(Room(memory=2000), kind=BATCH))
    ingest(gate.source.pk, [node("n2", pool="a", shape=Shape(room=Room(cpu=4000, memory=2000))), ends])
    assert reviewed() == ("clears", True)
    ingest(gate.source.pk, [node("n2", pool="a", state="down")])
    assert reviewed() == ("needs_action", True)
    assert api.delete(f"/api/v1/limits/{Limit.objects.get().pk}/").status_code == 204
    assert reviewed() == ("clears", False)


@pytest.mark.parametrize(("kind", "mode", "warned"), [("active", "enforce", True), ("active", "watch", False)])
def test_the_form_warns_of_an_active_limit(operator, source, kind, mode, warned):
    assert "keeps its reservation" in operator.get("/admin/limits/limit/add/").text
    fields = {"source": source.pk, "kind": kind, "per": "node", "max": 1, "mode": mode, "start_timeout": 600}
    saved = operator.post("/admin/limits/limit/add/", fields, follow=True)
    assert saved.redirect_chain == [("/limits/", 302)]
    assert ("keeps its reservation" in saved.text) is warned


def test_a_team_is_not_told_of_a_limit_that_names_another_teams_work(gate, api):
    fill(gate, job="crunch")
    block(gate, "small", 1000, namespace="shop")
    assert "for job crunch" in blocked(api)["small"]["summary"]
    assert blocked(client_of(member_of("shop")))["small"]["summary"].endswith("held at whywait's own limit.")

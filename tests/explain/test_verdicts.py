"""Whether a wait for room clears, and what its advice says, on two nodes of 2,048 MB."""

import pytest
from msgspec.structs import replace

from dashboard.explain.diagnose import diagnose
from dashboard.explain.fit import PlacedAllocation
from dashboard.explain.others import name_others
from dashboard.facts import (
    BATCH,
    SERVICE,
    Claim,
    Distinct,
    Need,
    Node,
    Port,
    Reason,
    Room,
    Rule,
    Shape,
    Verdict,
    WorkKey,
)
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.cluster import Cluster
from dashboard.sources.nomad.placement_failures import PlacementFailure
from dashboard.sources.nomad.quotas import explain_quota
from dashboard.sources.nomad.scheduling import preemption_of

SHAPE = Shape(room=Room(6000, 2048, 1000, 2), core_speed=2445, addresses={"default": ("a",)})
BLOCKED = Reason.TEMPLATE, Verdict.NEEDS_ACTION


def holder(job, memory, kind, *, priority=50, cores=0, ports=(), overdue=False, **more):
    claim = Claim(Room(20 + 2445 * cores, memory, 10, cores), ports, kind=kind, priority=priority, overdue=overdue)
    return PlacedAllocation(WorkKey("default", job, "g"), claim, **more)


def cluster_of(*nodes):
    cluster = Cluster()
    for number, holders in enumerate(nodes, 1):
        cluster.set_node(Node(f"n{number}", f"n{number}", 0, shape=SHAPE))
        for place, each in enumerate(holders):
            cluster.add(f"n{number}", f"{number}-{place}", each)
    return cluster


def answer(need, *nodes):
    found = diagnose(need, cluster_of(*nodes).table, 0).explanation
    summary = name_others(found.summary, found.others, WorkKey("default", "own", "g"), lambda _: True)
    assert not any(other.job and other.job in found.summary + found.advice for other in found.others)
    return found.verdict, summary, found.advice


def wanting(memory, **more):
    return Need(room=Room(20, memory), **more)


def test_a_service_that_waits_for_its_own_copies_needs_a_person():
    own = [holder("own", 1500, SERVICE)]
    need = wanting(1500, service_copies=1, service_count=3)
    verdict, summary, advice = answer(need, own, own)
    assert (verdict, "held by own itself (service, 1,500 MB)" in summary) == ("needs_action", True)
    assert "Lowering its count to 2" in advice
    assert diagnose(need, cluster_of(own, own).table, 0).relievable


def test_room_that_services_hold_needs_a_person_and_the_advice_has_the_number():
    web = [holder("shop", 600, SERVICE)]
    verdict, summary, advice = answer(wanting(1600), web, web)
    assert (verdict, summary.startswith("Waiting for worker capacity")) == ("needs_action", True)
    assert "With 1,448 MB of memory or less it starts now." in advice


@pytest.mark.parametrize(
    ("kind", "state", "verdict"),
    [
        (BATCH, {}, "clears"),
        (SERVICE, {}, "needs_action"),
        (SERVICE, {"stopping": True}, "clears"),
        (BATCH, {"stuck": BLOCKED}, "needs_action"),
        (BATCH, {"stuck": (Reason.STARTING, Verdict.UNKNOWN)}, "unknown"),
        (BATCH, {"overdue": True}, "unknown"),
        (BATCH, {"overdue": True, "stopping": True}, "clears"),
        ("", {}, "unknown"),
    ],
)
@pytest.mark.parametrize(
    ("need", "reason"),
    [
        (wanting(1000), "capacity"),
        (Need(ports=(Port("default", 80),)), "port"),
        (Need(distinct=(Distinct("", 1, "default", "first", None),)), "distinct"),
    ],
)
def test_a_wait_is_no_better_off_than_its_holder(need, reason, kind, state, verdict):
    found = diagnose(need, cluster_of([holder("first", 1500, kind, ports=(("a", 80),), **state)]).table, 0).explanation
    assert (found.reason, found.verdict) == (reason, verdict)


def test_stuck_dispatches_are_named_together_even_if_another_node_is_roomier():
    stuck = [holder(f"loader/dispatch-{n}", 320, BATCH, parent="loader", stuck=BLOCKED) for n in range(6)]
    verdict, summary, advice = answer(wanting(512), [holder("shop", 1700, SERVICE)], stuck)
    assert summary.endswith("n2 is held by loader (6 batch copies, 1,920 MB, stuck: a template lacks a value).")
    assert (verdict, "stuck themselves" in advice) == ("needs_action", True)


def test_a_service_clears_only_if_all_its_copies_will_fit():
    nodes = [holder("crunch", 2000, BATCH)], [holder("shop", 1100, SERVICE)]
    assert answer(wanting(1000, service_copies=2), *nodes)[0] == "clears"
    verdict, _, advice = answer(wanting(1000, service_copies=3, service_count=3), *nodes)
    assert (verdict, advice.startswith("Only 2 of its 3")) == ("needs_action", True)
    assert "With 316 MB of memory or less it starts now, and with 948 MB of memory or less it starts once" in advice


@pytest.mark.parametrize(
    ("count", "said"),
    [
        (3, "Lowering its count to 2 ends the wait once running work ends."),
        (4, "Lowering its count to 1 ends the wait now, and to 3 once running work ends."),
    ],
)
def test_a_lower_count_says_whether_batch_work_must_end_first(count, said):
    nodes = [holder("crunch", 2000, BATCH)], [holder("shop", 1100, SERVICE)]
    assert said in answer(wanting(1000, service_copies=3, service_count=count), *nodes)[2]


@pytest.mark.parametrize(("priority", "enabled", "said"), [(100, False, True), (100, True, False), (10, False, False)])
def test_preemption_is_advised_only_where_it_would_work(priority, enabled, said):
    low = [holder("tiny", 16, SERVICE, priority=1), holder("bulk", 1800, SERVICE, priority=1)]
    need = wanting(1000, priority=priority, preemption=preemption_of("service", priority, enabled))
    verdict, summary, advice = answer(need, low, low)
    assert (verdict, summary.index("bulk") < summary.index("tiny")) == ("needs_action", True)
    assert ("preemption for service jobs is off" in advice, "-preempt-service-scheduler=true" in advice) == (said, said)


def test_a_job_that_asks_for_cores_is_told_of_cores():
    need = Need(room=Room(memory=16, cores=2), priority=100, preemption=preemption_of("batch", 100, True))
    verdict, summary, advice = answer(need, [holder("pinned", 16, BATCH, cores=2)])
    assert "needs 2 whole cores; n1 has 0 cores free, and the rest is held by pinned (batch, 2 cores)" in summary
    assert (verdict, "Nomad does not preempt for cores" in advice) == ("clears", True)
    assert "With 1,090 MHz of CPU or less in place of whole cores it starts now." in advice
    slow = Cluster()
    slow.set_node(Node("n", "n", 0, shape=Shape(room=Room(2000, 2048, 0, 2), core_speed=2445)))
    assert "needs 1 whole core (2,445 MHz" in diagnose(Need(room=Room(cores=1)), slow.table, 0).explanation.summary


@pytest.mark.parametrize(("memory", "verdict"), [(600, "unknown"), (8, "clears")])
def test_later_work_casts_doubt_only_if_it_takes_the_room_that_was_freed(memory, verdict):
    cluster = cluster_of([holder("early", 600, BATCH, wanted_at=0)] * 3)
    waiting = cluster.subscribe(wanting(1800), "big", 1)
    for step in range(3):
        if memory > 8:
            cluster.remove("n1", f"1-{step}")
        cluster.add("n1", f"later-{step}", holder("later", memory, BATCH, wanted_at=2 + step))
        list(cluster.review(10 + step))
    found = waiting.diagnosis.explanation
    assert (found.verdict, "keeps no room for it" in found.advice) == (verdict, verdict == "unknown")


def test_a_queue_of_like_work_is_not_overtaking_itself():
    cluster = cluster_of([holder("queue", 1800, BATCH, wanted_at=0)])
    waiting = cluster.subscribe(wanting(1800, priority=50), "queue", 1)
    for step in range(5):
        cluster.remove("n1", f"1-{step}")
        cluster.add("n1", f"1-{step + 1}", holder("queue", 1800, BATCH, wanted_at=2 + step))
        list(cluster.review(10 + step))
    assert waiting.diagnosis.explanation.verdict == "clears"


def test_two_services_are_not_both_promised_the_same_room():
    cluster = cluster_of([holder("crunch", 2000, BATCH)])
    first, second = wanting(1500, service_copies=1), wanting(1400, service_copies=1)

    def verdicts(now):
        assert cluster.next_review <= now
        list(cluster.review(now))
        return [waiting.diagnosis.explanation.verdict for waiting in cluster.needs.values()]

    for need in (wanting(500), first):
        cluster.subscribe(need, need, 0)
    assert verdicts(1) == ["clears", "clears"]
    cluster.subscribe(second, second, 1)
    assert verdicts(2) == ["clears", "unknown", "unknown"]
    cluster.unsubscribe(first, first)
    assert verdicts(3) == ["clears", "clears"]


@pytest.mark.parametrize(
    ("held", "message", "verdict"),
    [
        ([(600, BATCH)], "memory exhausted (1100 needed > 1000 limit)", "clears"),
        ([(600, SERVICE), (100, BATCH)], "memory exhausted (1200 needed > 1000 limit)", "needs_action"),
        ([], "memory exhausted (500 needed > 400 limit)", "needs_action"),
        ([], "memory exhausted (1100 needed > 1000 limit)", "unknown"),
        ([(600, BATCH)], "something else", "unknown"),
    ],
)
def test_a_quota_clears_only_if_work_under_it_will_end(held, message, verdict):
    use = cluster_of([holder("first", *each) for each in held]).namespace_use
    use.refresh(0)
    found = explain_quota(
        PlacementFailure(wire.AllocationMetric(QuotaExhausted=[message]), 0), wanting(500), "default", use
    )
    assert (found.reason, found.verdict) == ("quota", verdict)
    assert ("400 MB of memory or less" in found.advice) == (verdict == "needs_action")


@pytest.mark.parametrize("kind", [BATCH, SERVICE])
def test_when_many_reasons_change_at_once_all_are_current_at_once_and_their_particulars_follow(kind):
    cluster, needs = cluster_of([holder("shop", 1500, kind)]), [wanting(600 + extra) for extra in range(30)]
    cluster.worded_at_once, cluster.rewordings = 3, 7
    waiting = [cluster.subscribe(need, number, 0) for number, need in enumerate(needs)]
    for now, state in ((10, "down"), (20, "ready")):
        cluster.set_node(Node("n1", "n1", now, state=state, shape=SHAPE))
        full = [diagnose(need, cluster.table, 0) for need in needs]
        assert set(cluster.review(now)) == set(range(30))
        outlined = {number for number, each in enumerate(waiting) if "n1" not in each.diagnosis.explanation.summary}
        assert len(outlined) == 23
        for found, right in zip((each.diagnosis for each in waiting), full, strict=True):
            assert found.explanation.reason == right.explanation.reason
            assert found.explanation.verdict == right.explanation.verdict
            assert (found.relievable, found.copies_per_node) == (right.relievable, right.copies_per_node)
        assert {told for later in range(1, 5) for told in cluster.review(now + later)} == outlined
        assert [each.diagnosis.explanation for each in waiting] == [right.explanation for right in full]


@pytest.mark.parametrize(
    ("rule", "helps"),
    [
        (Rule("${node.unique.name}", "=", "n1"), False),
        (Rule("n1", "is", "${node.unique.name}"), False),
        (Rule("${node.unique.name}", "!=", "n2"), True),
        (Rule("${node.unique.name}", "regexp", "^n"), True),
    ],
)
@pytest.mark.parametrize(("memory", "state"), [(1000, "ready"), (16, "ready"), (16, "down")])
def test_no_new_node_helps_work_that_is_tied_to_one(rule, helps, memory, state):
    cluster = cluster_of([holder("shop", 1500, SERVICE, ports=(("a", 80),))])
    cluster.set_node(Node("n1", "n1", 1, state=state, shape=replace(SHAPE, attributes={"node.unique.name": "n1"})))
    ports = (Port("default", 80),) if memory == 16 else ()
    found = diagnose(wanting(memory, rules=(rule,), ports=ports), cluster.table, 0)
    advised = any(words in found.explanation.advice for words in ("add a node", "More nodes would help"))
    assert (found.relievable, advised) == (helps, helps)

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.facts import Need, Reason, Room, Shape
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from dashboard.limits.gate import Ask, acquire
from dashboard.limits.models import Limit
from tests.support.facts import T, key, node, queue


def demand(client, **filters):
    return client.get("/api/v1/demand/", filters).json()["results"]


def in_pool(pool, **figures):
    return {"source": "ci", "pool": pool, "cpu": 0, "memory": 0, "millicores": 0} | figures


def diagnosed(job, count, memory, reason="capacity", pool="a", **more):
    need = Need(pool=pool, room=Room(cpu=100, memory=memory))
    return [
        facts.Diagnosis(job, T, need, usual(Reason(reason)), **more),
        queue(0, count, reason, key(job), pool=pool, diagnosis=job),
    ]


def test_only_what_more_nodes_would_relieve_is_counted(api, source):
    ingest(source.pk, diagnosed("big", 5, 900, relievable=True, copies_per_node=2))
    ingest(source.pk, diagnosed("small", 4, 200, relievable=True, copies_per_node=10))
    ingest(source.pk, diagnosed("huge", 7, 9000, "too_large"))
    ingest(source.pk, diagnosed("bound-to-a-node", 1, 900))
    ingest(source.pk, [queue(0, 3, "paused", pool="a")])
    assert api.get("/api/v1/demand/").json() == {
        "results": [
            {"source": "ci", "pool": "a", "waiting": 9, "cpu": 900, "memory": 5300, "nodes_wanted": 3, "millicores": 0}
        ],
        "next": None,
    }


def test_an_empty_pool_is_sized_by_the_nodes_that_it_had(api, source):
    ingest(source.pk, diagnosed("big", 5, 900, "no_nodes", relievable=True))
    assert demand(api) == [in_pool("a", waiting=5, cpu=500, memory=4500, nodes_wanted=None)]
    ingest(source.pk, [node(pool="a", state="gone", shape=Shape(room=Room(cpu=4000, memory=2048)))])
    assert demand(api) == [in_pool("a", waiting=5, cpu=500, memory=4500, nodes_wanted=3)]


def test_a_nodes_advertised_cap_sizes_waits_without_a_diagnosis(api, source):
    ingest(
        source.pk, [queue(0, 9, pool="a"), queue(0, 2, "no_nodes", key("x"), pool="b"), node(pool="a", max_active=4)]
    )
    assert demand(api) == [in_pool("a", waiting=9, nodes_wanted=3), in_pool("b", waiting=2, nodes_wanted=None)]
    first = api.get("/api/v1/demand/?limit=1").json()
    second = api.get(first["next"]).json()
    assert ([row["pool"] for row in first["results"] + second["results"]], second["next"]) == (["a", "b"], None)


def test_a_named_pool_with_nothing_waiting_reads_zero_and_an_unknown_source_is_an_error(api, source):
    assert demand(api) == []
    assert demand(api, source="ci", pool="idle") == [in_pool("idle", waiting=0, nodes_wanted=0)]
    reply = api.get("/api/v1/demand/?source=typo&pool=idle")
    assert reply.status_code == 400
    assert "typo" in reply.json()["source"][0]


def test_a_stale_source_never_reads_zero(api, client_with, source):
    Source.objects.create(name="silent", kind="pushed", stale_after=5, last_heard_at=T)
    for query in ("", "?source=silent&pool=a"):
        reply = api.get(f"/api/v1/demand/{query}")
        assert (reply.status_code, reply["Retry-After"]) == (503, "10")
        assert "silent is stale" in reply.json()["detail"]
    assert demand(api, source="ci") == demand(client_with("read", source=source)) == []


def test_the_line_at_the_gate_counts_only_as_far_as_a_new_node_would_move_it(api, source):
    ingest(source.pk, [node(pool="a")])
    Limit.objects.create(source=source, kind="active", per="node", max=2)
    for number in range(7):
        acquire(source.pk, Ask(key(), f"any-node-{number}", pool="a"))
    acquire(source.pk, Ask(key(), "this-node", node="n1"))
    assert demand(api) == [in_pool("a", waiting=5, nodes_wanted=3)]
    Limit.objects.create(source=source, kind="active", per="pool", max=3)
    assert demand(api) == [in_pool("a", waiting=1, nodes_wanted=1)]
    whole = Limit.objects.create(source=source, kind="starting", per="source", max=2, mode="watch")
    assert demand(api) == [in_pool("a", waiting=1, nodes_wanted=1)]
    Limit.objects.filter(pk=whole.pk).update(mode="enforce")
    assert demand(api) == []

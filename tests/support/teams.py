"""Sets up two teams on one node. Everything that belongs to the second has `MARK` in its name or its text."""

import time

from django.contrib.auth.models import User

from dashboard import facts
from dashboard.access import rights
from dashboard.access.models import Team
from dashboard.alerts.models import AlertRule, Silence
from dashboard.boosts.models import Boost
from dashboard.explain.diagnose import diagnose
from dashboard.explain.fit import Machine, PlacedAllocation
from dashboard.explain.reasons import usual
from dashboard.explain.table import NodeTable
from dashboard.facts import Claim, Need, Port, Reason, Room, Shape, Verdict, WorkKey
from dashboard.ledger.models import Source
from dashboard.ledger.models.work import digest_of
from dashboard.limits import gate, operator_actions
from dashboard.limits.models import Limit
from dashboard.retention.models import RetentionRule
from dashboard.sources.nomad.dialect import NOMAD_DIALECT
from tests.support import alerts
from tests.support.delays import measured
from tests.support.facts import T, allocation, node, queue

MARK = "zzsecret"
THEIRS = f"{MARK}-ns"
THEIR_COPIES, THEIR_DELAY = 73519, 2917  # No other figure has these digits.
# Version 0.1 stored these, with the names in them.
OLD_CAPACITY = facts.Explanation(
    Reason.CAPACITY,
    Verdict.CLEARS,
    "Waiting for worker capacity: each copy needs 900 MB of memory; n1 has 348 MB free.",
    f"Clears when enough room is freed. It is held by 2 placed copies of {MARK} and db. More nodes would also help.",
)
OLD_PORT = facts.Explanation(
    Reason.PORT,
    Verdict.NEEDS_ACTION,
    f"Its static port is taken: port 80 is in use on every node that matches (n1), held by {MARK}-a and {MARK}-b.",
    "Use a dynamic port, move the holder, or add a node.",
)


def member_of(*namespaces, logs=False, name="ann"):
    team = Team.objects.create(name=f"team of {name}")
    for namespace in namespaces:
        team.grants.create(namespace=namespace, logs=logs)
    user = User.objects.create_user(name)
    rights.record_groups(user, [])
    team.members.add(user)
    return user


def ours(job):
    return WorkKey("shop", job, "web")


def theirs(job):
    return WorkKey(THEIRS, f"{MARK}-{job}", f"{MARK}-group")


def failed(work, key, text):
    event = facts.TaskEvent(time=T + 50, task=f"{text}-task", type="Terminated", message=f"{text} event")
    return [
        allocation(key, 50, None, work=work, placed=40, ended=50, outcome="failed"),
        facts.Failure(work, key, T + 50, f"{text} cause", "n1", f"{text}-task", 1, events=(event,)),
        facts.LogTail(key, f"{text}-task", "stderr", f"{text} password"),
    ]


def waiting_work():
    """Returns a node that the other team fills, and work of ours that waits for it in every way."""
    machine = Machine(node(pool="main", shape=Shape(room=Room(4000, 2048), addresses={"default": ("10.0.0.1",)})))
    holder, claim = theirs("holder"), Claim(Room(500, 1700), ports=(("10.0.0.1", 80),))
    machine.add(f"{MARK}-1", PlacedAllocation(holder, claim))
    placed = facts.Allocation(holder, f"{MARK}-1", "n1", T, T, None, started_at=T, claim=claim, label=f"{MARK}-label")
    stated = [machine.node, placed]
    for job, need in (("room", Need(room=Room(100, 900), priority=50)), ("port", Need(ports=(Port("default", 80),)))):
        found = diagnose(need, NodeTable(NOMAD_DIALECT, [machine]), T)
        wait = facts.Wait(found.explanation, pool="main", diagnosis=found.key)
        stated += [found, facts.Queue(ours(job), T, (wait,))]
    return [
        *stated,
        facts.Queue(ours("old-room"), T, (facts.Wait(OLD_CAPACITY, holders=(holder,)),)),
        facts.Queue(ours("old-port"), T, (facts.Wait(OLD_PORT),)),
        facts.Queue(ours("crash"), T, (facts.Wait(OLD_PORT),)),
        queue(40, 0, work=ours("crash")),
    ]


def two_teams():
    source = Source.objects.create(name="ci", kind="pushed", last_heard_at=time.time())
    Source.objects.create(name="old", kind="nomad", frozen_at=T, reported_detail=f"Only {THEIRS} is followed.")
    measured(
        source,
        *waiting_work(),
        facts.Work(theirs("queued"), T, priority=90),
        queue(-86400, THEIR_COPIES, work=theirs("queued"), pool="main"),
        queue(0, work=theirs("mistyped"), pool=f"{MARK}-pool"),
        allocation(f"{MARK}-2", 10, work=theirs("starting")),
        allocation(f"{MARK}-3", 0, None, work=theirs("slow"), placed=-THEIR_DELAY, started=0),
        allocation("quick", 7, None, work=ours("quick"), placed=0, started=7),
        *failed(theirs("crash"), f"{MARK}-4", MARK),
        *failed(ours("crash"), "ours-1", "our"),
    )
    operator_actions.save_limit(Limit(source=source, kind="active", per="node", max=1), "operator")
    asks = [(theirs(f"gated-{n}"), f"{MARK}-t{n}") for n in range(3)] + [(ours("gated"), "ours-t")]
    tickets = [gate.acquire(source.pk, gate.Ask(work, key, "n1", wait=600)) for work, key in asks]
    operator_actions.free(tickets[0], "operator")
    times = {"started_at": T, "until": T + 9, "factor": 2, "asked_factor": 2, "asked_seconds": 9}
    for work in theirs("holder"), ours("quick"):
        where = {"source": source, "key": work.job, "node_key": "n1", "work_digest": digest_of(work)}
        Boost.objects.create(**where, **work._asdict(), **times, allocation=work.job, task=work.job)
    RetentionRule.objects.create(namespace=THEIRS, keep_failed_for=86400)
    RetentionRule.objects.create(job=f"{MARK}-job", keep_failed_for=86400)
    Team.objects.create(name=f"{MARK}-team", groups=[MARK]).grants.create(namespace=THEIRS)
    hook = alerts.webhook(f"https://{MARK}.example/", f"{MARK}-hook")
    AlertRule.objects.all().delete()
    for kind in ("wait_age", "queue_depth", "failures", "node_starting", "node_limited"):
        alerts.rule(kind, 0, hook, window=86400)
    rule = AlertRule.objects.create(name=f"{MARK}-rule", kind="wait_age", threshold=0, namespace=THEIRS)
    Silence.objects.create(rule=rule, comment=MARK, job="none", expires_at="2100-01-01T00:00Z")
    Silence.objects.create(namespace=THEIRS, job="none", expires_at="2100-01-01T00:00Z")
    alerts.evaluate(1)
    alerts.evaluate(2)
    measured(source)
    return source


def shared_lines_and_own_workers(source):
    """Adds limits and alert groups that are counted for each namespace or job, and a Concourse worker of each team."""
    for per, order in (("namespace", "oldest"), ("job", "priority"), ("source", "fair")):
        for mode in ("enforce", "watch"):
            Limit.objects.create(source=source, kind="active", per=per, order=order, mode=mode, max=1)
    for named in ({"namespace": THEIRS}, {"job": f"{MARK}-*"}):
        operator_actions.save_limit(Limit(source=source, kind="starting", per="node", max=1, **named), "operator")
    live = {"reported_state": "live", "last_heard_at": time.time() + 3600, "lease_until": time.time() + 3600}
    builds = Source.objects.create(name="builds", kind="concourse", **live)
    workers = {"shared": "linux", "ours": "shop:linux", f"{MARK}-worker": f"{THEIRS}:linux"}
    full = facts.Diagnosis("full", T, Need(refusal="It is full."), usual(Reason.CAPACITY), ("ours",))
    measured(
        builds,
        full,
        *(queue(5, work=ours(job), diagnosis="full") for job in ("waits", "waited")),
        queue(5, work=ours("undiagnosed")),
        *(node(name, pool=pool, max_active=5) for name, pool in workers.items()),
        allocation(f"{MARK}-step", 9, None, node=f"{MARK}-worker", work=theirs("build"), placed=1, started=9),
        allocation("our-step", 9, None, node="ours", work=ours("build"), placed=1, started=9),
        queue(5, work=theirs("next"), pool=f"{THEIRS}:linux"),
    )
    measured(builds, *(queue(20, 0, work=ours(job)) for job in ("waited", "undiagnosed")))
    for per in ("node", "pool"):
        for more in ({}, {"job": "*"}):
            Limit.objects.create(source=builds, kind="active", per=per, mode="watch", max=1, **more)
    Limit.objects.create(source=builds, kind="active", per="node", node=f"{MARK}-worker", mode="watch", max=1)
    for kind in ("wait_age", "queue_depth", "failures"):
        for group_by in (["namespace"], ["job"], ["namespace", "job"]):
            alerts.rule(kind, 0, window=86400, group_by=group_by)
    alerts.evaluate(3)
    alerts.evaluate(4)

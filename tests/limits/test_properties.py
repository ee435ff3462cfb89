"""The gate against a model that decides everything again from scratch, through any sequence of events."""

import random
import time
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from unittest.mock import patch

import pytest
from django.db import transaction
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from dashboard.ingest import ingest
from dashboard.ledger.models import HoldRecord, NodeRecord, Source, WaitRecord
from dashboard.limits import gate, operator_actions, reconcile, turns
from dashboard.limits.models import Limit, Ticket
from tests.support.facts import allocation, key, node

POOLS = {"n1": "x", "n2": "x", "n3": "y"}
NODES, CAPS = st.sampled_from(list(POOLS)), st.none() | st.integers(1, 2)
WHERE = [
    ("node", "", ""),
    ("node", "x", ""),
    ("node", "", "n1"),
    ("pool", "", ""),
    ("pool", "x", ""),
    ("source", "", ""),
]
SHARED = [("namespace", "", ""), ("namespace", "x", ""), ("job", "", ""), *WHERE]
WORK = [("", ""), ("", ""), ("red", ""), ("r*", ""), ("", "b*d"), ("*e*", "test")]
WIDEST_FIRST = ["source", "pool", "namespace", "job", "node"]
KINDS, SIZES = st.sampled_from(["starting", "active"]), st.integers(1, 3)
PLAIN_LIMITS = st.tuples(KINDS, st.sampled_from(WHERE), SIZES, st.just(("", "")), st.just("oldest"))
ORDERS = st.sampled_from(["fair", "priority", "oldest"])
ALL_LIMITS = st.tuples(KINDS, st.sampled_from(SHARED), SIZES, st.sampled_from(WORK), ORDERS)
TEAMS, JOBS = st.sampled_from(["red", "rose", "blue"]), st.sampled_from(["build", "test"])
ARRIVALS = st.tuples(NODES, st.booleans(), TEAMS, JOBS, st.integers(-1, 2))
SOMEONE = st.integers(0, 11)
TTL, START_TIMEOUT = 200, 130


@dataclass
class Entry:
    node: str | None
    pool: str
    expires: float
    namespace: str
    job: str
    priority: int
    number: int
    stage: str = "waiting"
    placed: bool = False
    granted_at: float = 0
    start_by: float | None = None

    @property
    def work(self):
        return key(self.job, namespace=self.namespace)


def covers(limit, entry, node):
    named = fnmatchcase(entry.namespace, limit.namespace or "*") and fnmatchcase(entry.job, limit.job or "*")
    return named and limit.pool in ("", entry.pool) and (limit.per != "node" or (node and limit.node in ("", node)))


def shares(limit, entry, node, other):
    """Says whether `other` has the same slots under the limit as `entry` would have on this node."""
    same = {"node": other.node == node, "pool": other.pool == entry.pool, "source": True}
    same["namespace"] = other.namespace == entry.namespace
    same["job"] = same["namespace"] and other.job == entry.job
    return same[limit.per] and covers(limit, other, node)


def holds(entry, kind):
    return entry.stage == "starting" or (entry.stage == "active" == kind)


class Gate(RuleBasedStateMachine):
    tried = Counter()
    limit_choices = PLAIN_LIMITS

    def __init__(self):
        super().__init__()
        self.now = float(int(time.time()))
        self.clock = patch("time.time", lambda: self.now)
        self.clock.start()
        self.savepoint = transaction.savepoint()
        self.source = Source.objects.create(name="ci", kind="pushed")
        self.entries, self.limits, self.made = {}, [], 0
        self.own, self.ready = dict.fromkeys(POOLS), dict.fromkeys(POOLS, True)
        ingest(self.source.pk, [node(name, pool=pool) for name, pool in POOLS.items()])

    def teardown(self):
        self.clock.stop()
        transaction.savepoint_rollback(self.savepoint)

    def has_room(self, entry, node):
        others = self.entries.values()
        if self.own[node] and sum(other.node == node and holds(other, "active") for other in others) >= self.own[node]:
            return False
        return all(
            sum(holds(other, limit.kind) and shares(limit, entry, node, other) for other in others) < limit.max
            for limit in self.limits
            if covers(limit, entry, node)
        )

    def node_for(self, entry):
        """Returns the least busy node on which the entry has room, if there is one."""

        def load(name):
            here = [other for other in self.entries.values() if other.node == name and other.stage != "waiting"]
            running = NodeRecord.objects.get(name=name).active
            return running + sum(not other.placed for other in here), sum(o.stage == "starting" for o in here), name

        nodes = [entry.node] if entry.node else [n for n in POOLS if POOLS[n] == entry.pool and self.ready[n]]
        free = [node for node in nodes if self.has_room(entry, node)]
        return min(free, key=load) if len(free) > 1 else next(iter(free), None)

    def next_turn(self):
        """Follows the rule as the manual states it."""
        waiting = [entry for entry in self.entries.values() if entry.stage == "waiting"]
        able = [entry for entry in waiting if self.node_for(entry)]
        self.tried["held"] += len(waiting) - len(able)
        if not able:
            return None
        turn = able[0]
        ordered = [limit for limit in self.limits if limit.order != "oldest"]
        for limit in sorted(ordered, key=lambda limit: (limit.order == "fair", WIDEST_FIRST.index(limit.per))):
            if covers(limit, turn, node := self.node_for(turn)):
                turn = self.first_under(limit, turn, node, able)
        self.tried["passed"] += turn is not able[0]
        return turn

    def first_under(self, limit, turn, node, able):
        def in_pool(other):
            return limit.per == "node" and other.pool == turn.pool and covers(limit, other, node)

        line = [other for other in able if shares(limit, turn, node, other) or (in_pool(other) and not other.node)]
        held = Counter(
            other.namespace
            for other in self.entries.values()
            if limit.order == "fair" and holds(other, limit.kind)
            if shares(limit, turn, node, other) or (in_pool(other) and not turn.node)
        )
        return min(line, key=lambda other: (held[other.namespace], -other.priority, other.number))

    @invariant()
    def those_whose_turn_it_is_have_gone_and_nobody_else(self):
        tickets = {t.allocation: t for t in Ticket.objects.filter(closed_at=None).select_related("node")}
        while entry := self.next_turn():
            self.tried["granted"] += 1
            entry.node, entry.stage, entry.granted_at = self.node_for(entry), "starting", self.now
            assert str(tickets[f"a{entry.number}"].node) == entry.node
            self.time_starts()
            if entry.expires == self.now + 60:
                entry.expires = self.now + TTL
        assert {n: t.stage for n, t in tickets.items()} == {n: entry.stage for n, entry in self.entries.items()}
        grants = Counter(entry.node for entry in self.entries.values() if entry.stage != "waiting")
        assert Counter(dict(NodeRecord.objects.values_list("name", "granted"))) == grants
        waiting = {name for name, entry in self.entries.items() if entry.stage == "waiting"}
        assert set(HoldRecord.objects.filter(ended_at=None).values_list("allocation", flat=True)) == waiting
        assert sum(wait.count for wait in WaitRecord.objects.filter(reason="limit", ended_at=None)) == len(waiting)

    def pick(self, number):
        return list(self.entries)[number % len(self.entries)] if self.entries else None

    def ask(self, name, node="", pool=""):
        entry = self.entries[name]
        gate.acquire(self.source.pk, gate.Ask(entry.work, name, node, pool, TTL, priority=entry.priority))

    @initialize(data=st.data(), limits=st.integers(1, 3), crowd=st.lists(ARRIVALS, min_size=6, max_size=6))
    def begin(self, data, limits, crowd):
        """Hypothesis turns rules off at random, so each run begins with a line that moves."""
        for _ in range(limits):
            self.add_limit(data)
        self.arrive(crowd)
        for _ in range(3):
            self.release(0)
            self.those_whose_turn_it_is_have_gone_and_nobody_else()

    @rule(data=st.data())
    def add_limit(self, data):
        self.set_limit(*data.draw(self.limit_choices))

    def set_limit(self, kind, where, most, work, order):
        (per, pool, node), (namespace, job) = where, work
        terms = {"namespace": namespace, "job": job, "order": order, "start_timeout": START_TIMEOUT}
        self.limits.append(Limit(source=self.source, kind=kind, per=per, pool=pool, node=node, max=most, **terms))
        operator_actions.save_limit(self.limits[-1], "test")
        self.time_starts()

    def time_starts(self):
        for entry in self.entries.values():
            if entry.stage == "starting":
                timed = any(limit.kind == "starting" and covers(limit, entry, entry.node) for limit in self.limits)
                entry.start_by = entry.granted_at + (START_TIMEOUT if timed else 600)
                entry.stage = "starting" if entry.start_by > self.now else "active"

    @rule(number=SOMEONE, most=st.integers(0, 5))
    def change_limit(self, number, most):
        if self.limits and most:
            limit = self.limits[number % len(self.limits)]
            limit.max = most
            operator_actions.save_limit(limit, "test")
        elif self.limits:
            operator_actions.delete_limit(self.limits.pop(number % len(self.limits)), "test")
        self.time_starts()

    @rule(crowd=st.lists(ARRIVALS, min_size=1, max_size=6))
    def arrive(self, crowd):
        for name, only_pool, *work in crowd:
            self.made += 1
            entry = Entry(None if only_pool else name, POOLS[name], self.now + 60, *work, self.made)
            self.entries[f"a{self.made}"] = entry
            self.ask(f"a{self.made}", *(("", POOLS[name]) if only_pool else (name,)))
            self.those_whose_turn_it_is_have_gone_and_nobody_else()

    @rule(number=SOMEONE)
    def ask_again(self, number):
        if name := self.pick(number):
            self.entries[name].expires = self.now + (60 if self.entries[name].stage == "waiting" else TTL)
            self.ask(name)

    @rule(number=SOMEONE)
    def release(self, number):
        if name := self.pick(number):
            del self.entries[name]
            assert gate.release(self.source.pk, name)

    @rule(news=st.dictionaries(SOMEONE, st.booleans(), min_size=1, max_size=3))
    def start_or_end(self, news):
        told = []
        for name, ended in {self.pick(number): ended for number, ended in news.items() if self.entries}.items():
            entry, end = self.entries[name], {"ended": 2, "outcome": "succeeded"} if ended else {}
            where = entry.node or {"x": "n1", "y": "n3"}[entry.pool]
            told.append(allocation(name, 2, None, node=where, work=entry.work, started=1, **end))
            if ended or entry.stage == "waiting":
                del self.entries[name]
            else:
                entry.stage, entry.placed = "active", True
        ingest(self.source.pk, told)

    @rule(name=NODES, cap=CAPS, ready=st.booleans())
    def node_changes(self, name, cap, ready):
        self.own[name], self.ready[name] = cap, ready
        ingest(self.source.pk, [node(name, pool=POOLS[name], max_active=cap, state="ready" if ready else "draining")])

    @rule(seconds=st.sampled_from([1, 31, 70, 135]))
    def time_passes(self, seconds):
        self.now += seconds
        self.entries = {name: entry for name, entry in self.entries.items() if entry.expires > self.now}
        for entry in self.entries.values():
            if entry.stage == "starting" and entry.start_by <= self.now:
                entry.stage = "active"
        reconcile.lapse_overdue()


VARIANTS = pytest.mark.parametrize(
    ("limits", "lookups"),
    [(PLAIN_LIMITS, turns.MOST_LOOKUPS), (ALL_LIMITS, turns.MOST_LOOKUPS), (ALL_LIMITS, 0)],
    ids=["oldest", "looked up", "loaded"],
)


@pytest.mark.slow
@VARIANTS
def test_no_cap_is_exceeded_no_slot_is_idle_and_the_order_is_kept(db, monkeypatch, limits, lookups):
    monkeypatch.setattr(turns, "MOST_LOOKUPS", lookups)
    monkeypatch.setattr(Gate, "limit_choices", limits)
    monkeypatch.setattr(Gate, "tried", Counter())
    run_state_machine_as_test(Gate, settings=settings(max_examples=15, stateful_step_count=25))
    assert min(Gate.tried["granted"], Gate.tried["held"]) > 50
    assert (Gate.tried["passed"] > 0) == (limits is ALL_LIMITS)


@VARIANTS
def test_the_same_holds_on_a_short_walk_through_every_rule(db, monkeypatch, limits, lookups):
    """So few of Hypothesis's examples would be its simplest ones, in which nobody is passed."""
    monkeypatch.setattr(turns, "MOST_LOOKUPS", lookups)
    monkeypatch.setattr(Gate, "tried", Counter())
    draw, model, teams, nodes = random.Random(lookups), Gate(), ["red", "rose", "blue"], list(POOLS)
    ordered = [(("source", "", ""), 3, ("", ""), "fair"), (("job", "", ""), 1, ("r*", ""), "priority")]
    plain = [(("pool", "", ""), 2, ("", ""), "oldest")]

    def arrival():
        return draw.choice(nodes), draw.random() < 0.5, draw.choice(teams), draw.choice(["a", "b"]), draw.randrange(3)

    steps = [
        lambda: model.arrive([arrival() for _ in range(5)]),
        lambda: model.release(0),
        lambda: model.start_or_end({draw.randrange(3): draw.random() < 0.5 for _ in range(2)}),
        lambda: model.ask_again(draw.randrange(12)),
        lambda: model.node_changes(draw.choice(nodes), draw.choice([None, 1, 2]), draw.random() < 0.8),
        lambda: model.change_limit(draw.randrange(3), draw.randint(1, 3)),
        lambda: model.time_passes(31),
    ]
    try:
        model.set_limit("starting", ("node", "", ""), 1, ("", ""), "oldest")
        for terms in ordered if limits is ALL_LIMITS else plain:
            model.set_limit("active", *terms)
        for step in steps * 5:
            step()
            model.those_whose_turn_it_is_have_gone_and_nobody_else()
    finally:
        model.teardown()
    assert min(Gate.tried["granted"], Gate.tried["held"]) > 8
    assert (Gate.tried["passed"] > 0) == (limits is ALL_LIMITS)

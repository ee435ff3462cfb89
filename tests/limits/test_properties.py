"""The gate against a model that decides everything again from scratch, through any sequence of events."""

import time
from collections import Counter
from dataclasses import dataclass
from unittest.mock import patch

from django.db import transaction
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from dashboard.ingest import ingest
from dashboard.ledger.models import HoldRecord, NodeRecord, Source, WaitRecord
from dashboard.limits import gate, operator_actions, reconcile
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
LIMITS = st.tuples(st.sampled_from(["starting", "active"]), st.sampled_from(WHERE), st.integers(1, 3))
ARRIVALS = st.tuples(NODES, st.booleans())
SOMEONE = st.integers(0, 11)
TTL, START_TIMEOUT = 200, 130


@dataclass
class Entry:
    node: str | None
    pool: str
    expires: float
    stage: str = "waiting"
    start_by: float | None = None


class Gate(RuleBasedStateMachine):
    tried = Counter()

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

    def caps(self, node, pool):
        """Each cap on that place: its kind, its size and who shares it."""
        if node and self.own[node]:
            yield "active", self.own[node], lambda entry: entry.node == node
        for limit in self.limits:
            if limit.pool in ("", pool) and (limit.per != "node" or (node and limit.node in ("", node))):
                shares = {"node": lambda e: e.node == node, "pool": lambda e: e.pool == pool, "source": lambda e: True}
                yield limit.kind, limit.max, shares[limit.per]

    def has_room(self, node, pool):
        stages = {"starting": ["starting"], "active": ["starting", "active"]}
        return all(
            sum(shares(entry) and entry.stage in stages[kind] for entry in self.entries.values()) < most
            for kind, most, shares in self.caps(node, pool)
        )

    @invariant()
    def the_oldest_that_can_go_have_gone_and_nobody_else(self):
        tickets = {t.allocation: t for t in Ticket.objects.filter(closed_at=None).select_related("node")}
        for name, entry in self.entries.items():
            if entry.stage != "waiting":
                continue
            nodes = [entry.node] if entry.node else [n for n in POOLS if POOLS[n] == entry.pool and self.ready[n]]
            free = [node for node in nodes if self.has_room(node, entry.pool)]
            self.tried["granted" if free else "held"] += 1
            if free:
                assert str(tickets[name].node) in free
                entry.node, entry.stage = tickets[name].node.name, "starting"
                timed = any(kind == "starting" for kind, _, _ in self.caps(entry.node, entry.pool))
                entry.start_by = self.now + (START_TIMEOUT if timed else 600)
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
        gate.acquire(self.source.pk, gate.Ask(key(job=name[-1]), name, node, pool, TTL))

    @initialize(limits=st.lists(LIMITS, min_size=1, max_size=3), crowd=st.lists(ARRIVALS, min_size=6, max_size=6))
    def begin(self, limits, crowd):
        """Hypothesis turns rules off at random, so each run begins with a line that moves."""
        for limit in limits:
            self.add_limit(limit)
        self.arrive(crowd)
        for _ in range(3):
            self.release(0)
            self.the_oldest_that_can_go_have_gone_and_nobody_else()

    @rule(limit=LIMITS)
    def add_limit(self, limit):
        kind, (per, pool, node), most = limit
        self.limits.append(Limit(source=self.source, kind=kind, per=per, pool=pool, node=node, max=most))
        self.limits[-1].start_timeout = START_TIMEOUT
        operator_actions.save_limit(self.limits[-1], "test")

    @rule(number=SOMEONE, most=st.integers(0, 5))
    def change_limit(self, number, most):
        if self.limits and most:
            limit = self.limits[number % len(self.limits)]
            limit.max = most
            operator_actions.save_limit(limit, "test")
        elif self.limits:
            operator_actions.delete_limit(self.limits.pop(number % len(self.limits)), "test")

    @rule(crowd=st.lists(ARRIVALS, min_size=1, max_size=6))
    def arrive(self, crowd):
        for name, only_pool in crowd:
            self.made += 1
            self.entries[f"a{self.made}"] = Entry(None if only_pool else name, POOLS[name], self.now + 60)
            self.ask(f"a{self.made}", *(("", POOLS[name]) if only_pool else (name,)))
            self.the_oldest_that_can_go_have_gone_and_nobody_else()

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
            told.append(allocation(name, 2, None, node=where, work=key(job=name[-1]), started=1, **end))
            if ended or entry.stage == "waiting":
                del self.entries[name]
            else:
                entry.stage = "active"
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


def test_no_cap_is_exceeded_no_slot_leaks_and_nobody_waits_needlessly(db):
    run_state_machine_as_test(Gate, settings=settings(max_examples=30, stateful_step_count=25))
    assert min(Gate.tried["granted"], Gate.tried["held"]) > 100

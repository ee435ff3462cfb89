"""Writes a batch of facts to the ledger in a fixed number of queries, under the source's lock."""

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from django.db.models import F, QuerySet

from dashboard import facts
from dashboard.common import live
from dashboard.facts import Fact, Outcome, Reason, WorkKey
from dashboard.ledger import autoscaling, bulk, changes, group_tallies, node_history, tallies
from dashboard.ledger.models import (
    AllocationRecord,
    DiagnosisRecord,
    HoldRecord,
    JobAliasRecord,
    NodeRecord,
    Phase,
    Source,
    WaitRecord,
    WorkRecord,
)
from dashboard.ledger.models.work import digest_of
from dashboard.ledger.nodes import ensure_nodes, write_nodes
from dashboard.ledger.timeline import Timeline, wait_key_of

WorkFact = facts.Work | facts.Queue | facts.Allocation | facts.Hold | facts.History
Row = TypeVar("Row", WaitRecord, AllocationRecord, HoldRecord)
TIMES = attrgetter("wanted_at", "placed_at", "started_at", "held", "node_id")
SPAN = attrgetter("pool", "since", "counted_at", "ended_at", "count", "lost", "counts_json")
LIMIT = Reason.LIMIT.value
NO_CLAIM = facts.Claim()


class LedgerChanges(NamedTuple):
    """These are the rows that a batch changed. A new allocation has no id here."""

    nodes: list[NodeRecord]
    works: list[WorkRecord]
    allocations: list[AllocationRecord]


def write(source: Source, incoming: Sequence[Fact]) -> LedgerChanges:
    """Applies the facts and returns what changed. The caller holds `ledger.sources.locked`."""
    nodes = write_nodes(source, [fact for fact in incoming if isinstance(fact, facts.Node)])
    write_diagnoses(source, {fact.key: fact for fact in incoming if isinstance(fact, facts.Diagnosis)})
    write_aliases(source, [fact for fact in incoming if isinstance(fact, facts.JobAlias)])
    changes.write_versions(source, [fact for fact in incoming if isinstance(fact, facts.Work)])
    about_work = [fact for fact in incoming if isinstance(fact, WorkFact)]
    batch = Batch(source, about_work)
    for fact in about_work:
        batch.apply(fact)
    live.publish("ledger")
    return LedgerChanges(nodes, *batch.save())


def write_diagnoses(source: Source, incoming: dict[str, facts.Diagnosis]) -> None:
    bulk.execute(
        f'INSERT INTO {DiagnosisRecord._meta.db_table} (source_id, "key", "time", fact_json) VALUES (%s, %s, %s, %s) '
        'ON CONFLICT (source_id, "key") DO UPDATE SET "time" = excluded."time", fact_json = excluded.fact_json',
        [(source.pk, key, fact.time, bulk.encoded(fact)) for key, fact in incoming.items()],
    )


def describe_work(work: WorkRecord, fact: facts.Work) -> None:
    work.parent, work.reference = fact.parent, fact.reference
    work.ended_at = (work.ended_at or fact.time) if fact.ended else None
    work.outcome = fact.outcome.value if fact.outcome else None
    if fact.priority is not None:
        work.priority = fact.priority
    if fact.room is not None:
        work.cpu, work.memory = fact.room.cpu or None, fact.room.memory or None
    if fact.url is not None:
        work.url = fact.url


def write_aliases(source: Source, incoming: Iterable[facts.JobAlias]) -> None:
    bulk.execute(
        f'INSERT INTO {JobAliasRecord._meta.db_table} (source_id, "key", namespace, job, "time") '
        'VALUES (%s, %s, %s, %s, %s) ON CONFLICT (source_id, "key") '
        'DO UPDATE SET job = excluded.job, "time" = excluded."time"',
        [(source.pk, fact.key, fact.namespace, fact.job, fact.time) for fact in incoming],
    )


def by_work(rows: Iterable[Row], works: Iterable[int]) -> dict[int, list[Row]]:
    groups: dict[int, list[Row]] = {pk: [] for pk in works}
    for row in rows:
        if row.work_id in groups:
            groups[row.work_id].append(row)
    return groups


def neighbours(works: Collection[int], nodes: Collection[int], *, unhealthy: bool) -> QuerySet[AllocationRecord]:
    """Returns the allocations that share a wait and may have to explain it. The gate's waits need none."""
    phases = [Phase.STARTING, Phase.HELD, *([Phase.RUNNING] if unhealthy else [])]
    waiting = AllocationRecord.objects.filter(work__in=works, phase__in=phases).exclude(reason="")
    # Adding zero keeps the planner off the index by node, which holds each node's whole history.
    return waiting.alias(on=F("node_id") + 0).filter(on__in=nodes).exclude(phase=Phase.HELD, reason=Reason.STARTING)


class Batch:
    """A batch loads the rows that its facts touch, applies the facts in memory, and saves the difference."""

    def __init__(self, source: Source, incoming: Sequence[WorkFact]) -> None:
        self.source = source
        self.works = bulk.Table(WorkRecord, fixed=("source_id", "digest", "namespace", "job", "name"))
        self.waits = bulk.Table(WaitRecord, fixed=("source_id", "work_id", "namespace", "node_id", "derived", "reason"))
        self.allocations = bulk.Table(AllocationRecord, fixed=("source_id", "work_id", "key"))
        self.holds = bulk.Table(HoldRecord, fixed=("source_id", "work_id", "allocation"))
        flat = [inner for fact in incoming for inner in (fact.facts if isinstance(fact, facts.History) else (fact,))]
        self.pools: dict[int, str] = {}
        self.moved: dict[int, list[facts.NodeSetup]] = {}
        self.node_ids: dict[str, int] = {}
        self.load_nodes(flat)
        self.timelines = self.load_works({fact.work: 0.0 for fact in incoming} | {f.work: f.time for f in flat})
        self.by_id = {timeline.work.pk: timeline for timeline in self.timelines.values()}
        self.by_key: dict[str, AllocationRecord] = {}
        # Rows that a replayed history no longer has are deleted together when the batch is saved.
        self.obsolete_allocations: list[AllocationRecord] = []
        self.obsolete_waits: list[WaitRecord] = []
        self.replayed = [self.timelines[fact.work].work.pk for fact in incoming if isinstance(fact, facts.History)]
        keys = {fact.key for fact in flat if isinstance(fact, facts.Allocation)}
        self.load_rows(keys | {fact.allocation for fact in flat if isinstance(fact, facts.Hold)})
        self.waits_before = tallies.of_waits(self.waits.rows())
        self.work_rows = {pk: timeline.work for pk, timeline in self.by_id.items()}
        self.groups_before = group_tallies.of_waits(self.waits.rows(), self.work_rows)
        self.phases_before = tallies.of_allocations(self.allocations.rows())
        self.times_before = {key: TIMES(allocation) for key, allocation in self.by_key.items()}
        self.spans_before = [(wait, SPAN(wait)) for wait in self.waits.rows() if wait.sampled]

    def load_nodes(self, flat: Sequence[WorkFact]) -> None:
        keys = {fact.node for fact in flat if isinstance(fact, facts.Allocation | facts.Hold)}
        keys.update(wait.node for fact in flat if isinstance(fact, facts.Queue) for wait in fact.waits)
        for key, (pk, pool, earlier_json) in ensure_nodes(self.source, keys - {""}).items():
            self.node_ids[key], self.pools[pk] = pk, pool
            if earlier_json:
                self.moved[pk] = node_history.setups_in(earlier_json)

    def load_works(self, times: dict[WorkKey, float]) -> dict[WorkKey, Timeline]:
        keys = {digest_of(key): key for key in times}
        stored = WorkRecord.objects.filter(source=self.source)
        found = self.works.track(stored.filter(digest__in=keys))
        self.old_works = [work.pk for work in found]
        known = {work.digest for work in found}
        new = {
            digest: WorkRecord(source_id=self.source.pk, digest=digest, seen_at=times[key], **key._asdict())
            for digest, key in keys.items()
            if digest not in known
        }
        if new:
            bulk.insert(WorkRecord, new.values())
            for digest, pk in stored.filter(digest__in=new).values_list("digest", "id"):
                new[digest].pk = pk
        found += self.works.track(new.values())
        return {keys[work.digest]: Timeline(work, self.waits, self.pools) for work in found}

    def load_rows(self, keys: Collection[str]) -> None:
        """Loads the named allocations with their holds and neighbours, the open waits, and replayed works whole."""
        waits = self.waits.track(
            WaitRecord.objects.filter(work__in=self.old_works, ended_at=None) if self.old_works else ()
        )
        found: list[AllocationRecord] = []
        holds: list[HoldRecord] = []
        for chunk in bulk.batches(list(keys), 5000):
            found += self.allocations.track(AllocationRecord.objects.filter(source=self.source, key__in=chunk))
            if any(wait.reason == LIMIT for wait in waits):
                named = HoldRecord.objects.filter(source=self.source, allocation__in=chunk, ended_at=None)
                holds += self.holds.track(hold for hold in named if hold.work_id in self.by_id)
        nodes = {*self.pools, *(allocation.node_id for allocation in found)}
        sharing = {wait.work_id for wait in waits if wait.derived and wait.reason != LIMIT and wait.node_id in nodes}
        if sharing:
            unhealthy = any(wait.reason == Reason.UNHEALTHY for wait in waits)
            found += self.allocations.track(neighbours(sharing, nodes, unhealthy=unhealthy))
        if self.replayed:
            waits += self.waits.track(WaitRecord.objects.filter(work__in=self.replayed))
            holds += self.holds.track(HoldRecord.objects.filter(work__in=self.replayed).order_by("id"))
            found += self.allocations.track(AllocationRecord.objects.filter(work__in=self.replayed))
        for wait in waits:
            if wait.ended_at is None:
                self.by_id[wait.work_id].open[wait_key_of(wait)] = wait
                if wait.derived and wait.node_id:
                    self.pools.setdefault(wait.node_id, wait.pool)
        for hold in holds:
            if hold.ended_at is None:
                self.by_id[hold.work_id].holds[hold.allocation] = hold
                self.by_id[hold.work_id].add_member((True, hold.node_id, LIMIT), hold.allocation, hold)
        for allocation in sorted(found, key=attrgetter("reason_since", "id")):
            self.by_key[allocation.key] = allocation
            if timeline := self.by_id.get(allocation.work_id):
                timeline.add_member(timeline.wait_key_for(allocation), allocation.key, allocation)
        for timeline in self.by_id.values():
            timeline.count_unloaded()
        self.past = by_work(waits, self.replayed), by_work(found, self.replayed), by_work(holds, self.replayed)

    def apply(self, fact: WorkFact) -> None:
        timeline = self.timelines[fact.work]
        if isinstance(fact, facts.Allocation):
            self.apply_allocation(timeline, fact)
        elif isinstance(fact, facts.Queue):
            waits = {(False, self.node_ids.get(w.node), w.explanation.reason.value): w for w in fact.waits}
            timeline.set_queue(waits, fact.time)
        elif isinstance(fact, facts.Work):
            describe_work(timeline.work, fact)
        elif isinstance(fact, facts.Hold):
            self.apply_hold(timeline, fact)
        else:
            self.replay(timeline, fact)

    def apply_allocation(self, timeline: Timeline, fact: facts.Allocation) -> None:
        row = self.by_key.get(fact.key)
        if row is None:
            row = AllocationRecord(
                source_id=self.source.pk, work_id=timeline.work.pk, key=fact.key, reason_since=fact.time
            )
            self.by_key[fact.key] = self.allocations.add(row)
        elif row.work_id != timeline.work.pk or (row.ended_at is not None and row.outcome != Outcome.GONE):
            return  # A key belongs to its first work, and an end is final.
        old = timeline.wait_key_for(row)
        waiting = fact.waiting if fact.ended_at is None else None
        reason = waiting.reason.value if waiting else ""
        if reason != row.reason:
            if row.reason not in ("", Reason.STARTING) and row.started_at is None:
                row.held += max(min(fact.time, fact.started_at or fact.time) - row.reason_since, 0)
            row.reason, row.reason_since = reason, fact.time
        row.waiting_json = bulk.encoded(waiting) if waiting else ""
        row.node_id, row.label = self.node_ids[fact.node], fact.label
        if fact.claim != NO_CLAIM:  # A pushed source knows an allocation's size only when it is placed.
            row.claim_json = bulk.encoded(fact.claim)
        row.placed_at, row.ended_at = fact.placed_at, fact.ended_at
        row.outcome = fact.outcome.value if fact.outcome else ""
        # A restart overwrites the scheduler's start time, and a new connection no longer knows when it was wanted.
        row.started_at = fact.started_at if row.started_at is None else row.started_at
        row.wanted_at = fact.wanted_at if row.wanted_at is None else row.wanted_at
        row.phase = timeline.phase_of(row).value
        if fact.stopping_unstarted and row.phase == Phase.RUNNING and row.started_at is None:
            row.phase = Phase.STARTING.value
        timeline.move(row.key, row, old, timeline.wait_key_for(row), fact.time, waiting)

    def apply_hold(self, timeline: Timeline, fact: facts.Hold) -> None:
        hold = timeline.holds.get(fact.allocation)
        if not fact.holding:
            if hold:
                hold.ended_at = max(fact.time, hold.since)
                self.switch_hold(timeline, hold, fact.time, holding=False)
            return
        node = self.node_ids.get(fact.node)
        if hold is None:
            hold = HoldRecord(
                source_id=self.source.pk, work_id=timeline.work.pk, allocation=fact.allocation, since=fact.time
            )
            hold.node_id, hold.pool = node, fact.pool
            self.switch_hold(timeline, self.holds.add(hold), fact.time, holding=True)
        else:
            old, hold.node_id, hold.pool = hold.node_id, node, fact.pool
            timeline.move(hold.allocation, hold, (True, old, LIMIT), (True, node, LIMIT), fact.time, None)

    def switch_hold(self, timeline: Timeline, hold: HoldRecord, time: float, *, holding: bool) -> None:
        row = self.by_key.get(hold.allocation)
        row = row if row and row.work_id == hold.work_id and row.reason else None
        old, wait_key = timeline.wait_key_for(row) if row else None, (True, hold.node_id, LIMIT)
        if holding:
            timeline.holds[hold.allocation] = hold
        else:
            del timeline.holds[hold.allocation]
        timeline.move(hold.allocation, hold, None if holding else wait_key, wait_key if holding else None, time, None)
        if row:
            row.phase = timeline.phase_of(row).value
            timeline.move(row.key, row, old, timeline.wait_key_for(row), time, None)

    def replay(self, timeline: Timeline, history: facts.History) -> None:
        """Rebuilds a work's waits.

        A batch has at most one history for a work, and no other fact about its waits before it.
        """
        pk = timeline.work.pk
        waits, allocations, holds = self.past[0][pk], self.past[1][pk], self.past[2][pk]
        timeline.reset(waits)
        in_history = {fact.key for fact in history.facts if isinstance(fact, facts.Allocation)}
        self.obsolete_allocations += [row for row in allocations if row.key not in in_history]
        for row in allocations:
            row.reason, row.held, row.wanted_at, row.started_at, row.ended_at = "", 0, None, None, None
            row.claim_json = "{}"
        switches = [(hold.since, True, hold) for hold in holds]
        switches += [(hold.ended_at, False, hold) for hold in holds if hold.ended_at is not None]
        switches.sort(key=lambda switch: (switch[0], switch[2].pk, not switch[1]), reverse=True)
        for fact in (*history.facts, None):
            while switches and (fact is None or switches[-1][0] <= fact.time):
                time, holding, hold = switches.pop()
                if holding != (hold.allocation in timeline.holds):
                    self.switch_hold(timeline, hold, time, holding=holding)
            if fact:
                self.apply(fact)
        self.obsolete_waits += [wait for unused in timeline.reusable_waits.values() for wait in unused]
        timeline.reusable_waits = {}

    def save(self) -> tuple[list[WorkRecord], list[AllocationRecord]]:
        self.allocations.drop(self.obsolete_allocations)
        self.waits.drop(self.obsolete_waits)
        for key, before in self.times_before.items():
            if TIMES(self.by_key[key]) != before:
                self.by_key[key].sampled = False
        for wait in self.waits.rows() if self.moved else ():
            if (
                wait.derived
                and wait.ended_at is not None
                and wait.node_id
                and (earlier := self.moved.get(wait.node_id))
            ):
                wait.pool = node_history.pool_of_wait(earlier, self.pools[wait.node_id], wait.ended_at) or wait.pool
        for wait, span in self.spans_before:
            wait.sampled = SPAN(wait) == span
        autoscaling.apply_to(self.source, self.waits.rows())
        tallies.adjust_waits(self.source, self.waits_before, tallies.of_waits(self.waits.rows()))
        group_tallies.mark_families(self.waits.rows(), self.work_rows)
        group_tallies.adjust(self.source, self.groups_before, group_tallies.of_waits(self.waits.rows(), self.work_rows))
        tallies.adjust_nodes(self.phases_before, tallies.of_allocations(self.allocations.rows()))
        self.waits.save()
        self.holds.save()
        return self.works.save(), self.allocations.save()

"""Places the copies of a job that was not submitted in a table of nodes, to see which of them would have to wait."""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from dashboard.explain import fit
from dashboard.explain.assessment import Assessment
from dashboard.explain.checks import Matcher
from dashboard.explain.diagnose import describe, diagnose
from dashboard.explain.dialect import Dialect
from dashboard.explain.fit import Machine, ObstacleKind, PlacedAllocation
from dashboard.explain.preemption import LOWEST_PRIORITY
from dashboard.explain.resizing import resizing_advice
from dashboard.explain.room_sentences import count_advice
from dashboard.explain.table import NodeTable
from dashboard.explain.units import STEPS, describe_amount
from dashboard.facts import SERVICE, Claim, Diagnosis, Need, PeerRelation, Reason, Verdict, WorkKey
from dashboard.sources.base import GroupRequest, InvalidJob, JobRequest
from dashboard.wording import listed

# Effort is counted in allocations visited. These bound a check to a few seconds, and its search for a change to less.
MOST_EFFORT, SEARCH_EFFORT = 20_000_000, 3_000_000
PLACEMENT_EFFORT, ASSESSMENT_EFFORT = 100, 1000
FEW_CANDIDATES = 20  # Under a peer rule all nodes are assessed for every copy, so only this many are then ranked.


class TooMuchToCheck(InvalidJob):
    pass


class GroupFit(NamedTuple):
    wanted: int
    placed: int
    replaced: int  # The job's present version has this many copies of the group.
    diagnosis: Diagnosis | None = None  # This says why the other copies would wait.
    canary_waits: bool = False
    evicts_on: int = 0  # On this many nodes it fits only by evicting work of a lower priority.
    change: str = ""  # This sentence names the smallest change with which all would start.
    # These sentences of the diagnosis take the placed copies as given, so `change` does better than they do.
    partial_advice: tuple[str, ...] = ()


def fit_job(job: JobRequest, table: NodeTable, now: float) -> dict[WorkKey, GroupFit]:
    job = job._replace(groups=tuple(map(as_admitted, job.groups)))
    planner = Planner(job, table, now)
    with planner.undone():
        fits = planner.place(job.groups, explain=True)
    planner.effort_left = SEARCH_EFFORT
    for group in job.groups:
        with suppress(TooMuchToCheck):
            work = job.work_of(group)
            fits[work] = fits[work]._replace(change="" if group.admission else smallest_change(planner, group, fits))
    return fits


def as_admitted(group: GroupRequest) -> GroupRequest:
    """At least one copy is placed even if none is admitted, which shows whether it could ever fit."""
    return group._replace(copies=max(group.admission.copies, 1)) if group.admission else group


def smallest_change(planner: "Planner", group: GroupRequest, fits: dict[WorkKey, GroupFit]) -> str:
    """Finds the least that the group must give up for all its copies to start, without displacing another group."""
    work, room, dialect = planner.job.work_of(group), group.need.room, planner.table.dialect
    found = fits[work]
    # For a single copy, the diagnosis's own advice already says it.
    if not found.diagnosis or (found.wanted == 1 and not found.canary_waits):
        return ""

    def starts(changed: GroupRequest) -> bool:
        with planner.undone():
            after = planner.place([changed if each is group else each for each in planner.job.groups])
        must_fit = [name for name, each in fits.items() if name == work or not each.diagnosis]
        return all(after[name].placed >= after[name].wanted for name in must_fit)

    def resized(**amounts: int) -> GroupRequest:
        return group._replace(need=replace(group.need, room=replace(room, **amounts)))

    def largest(name: str, **others: int) -> int:
        """Returns the most of one resource with which the group starts, or 0 if no amount does."""
        asked, step = getattr(room, name), STEPS.get(name, 1)
        if asked % step and starts(resized(**others | {name: asked})):
            return int(asked)
        amounts = range(asked - asked % step, getattr(dialect.least, name) - 1, -step)
        if not (amounts and starts(resized(**others | {name: amounts[-1]}))):
            return 0
        return amounts[bisect_left(amounts, True, key=lambda amount: starts(resized(**others | {name: amount})))]

    options = []  # Each is the share that is kept, and its wording.
    if found.canary_waits and starts(group._replace(canaries=0)):
        options.append((1.0, planner.job.without_canary))
    if found.placed and not group.per_node and starts(group._replace(copies=found.placed)):
        options.append((found.placed / found.wanted, f"a count of {found.placed:,}"))
    if found.diagnosis.explanation.reason in (Reason.CAPACITY, Reason.TOO_LARGE):
        # Each resource in turn takes all that it can, while those after it ask for the least.
        sizes = {
            name: least
            for name in (dialect.scale.memory, dialect.scale.cpu, dialect.scale.disk)
            if getattr(room, name) > (least := getattr(dialect.least, name))
        }
        for name in sizes:
            sizes[name] = largest(name, **sizes) or sizes[name]
        lowered = {name: size for name, size in sizes.items() if size < getattr(room, name)}
        if lowered and starts(resized(**lowered)):
            amounts = listed([describe_amount(name, size) for name, size in lowered.items()])
            kept = min(size / getattr(room, name) for name, size in lowered.items())
            options.append((kept, f"at most {amounts} for each copy"))
    ways = ", or with ".join(wording for _, wording in sorted(options, reverse=True))
    return ways and f"The whole group would start now with {ways}."


class Planner:
    """Changes the table as the scheduler would, and can undo its changes."""

    def __init__(self, job: JobRequest, table: NodeTable, now: float) -> None:
        self.job, self.table, self.now = job, table, now
        self.present: dict[WorkKey, list[str]] = defaultdict(list)  # Each work maps to its allocations, oldest first.
        for tag in {group.work or (job.namespace, job.job) for group in job.groups}:
            for key, row in table.tagged.get(tag, {}).items():
                self.present[table.machines[row].allocations[key].work].append(key)
        self.changes: list[tuple[str, str, PlacedAllocation | None]] = []
        self.keys = (f"planned {number}" for number in count())
        self.effort_left = MOST_EFFORT

    def spend(self, effort: int) -> None:
        self.effort_left -= effort
        if self.effort_left < 0:
            raise TooMuchToCheck("The job has too many copies or constraints to check.")

    def diagnosis(self, assessment: Assessment) -> Diagnosis:
        return describe(assessment, self.now)

    @contextmanager
    def undone(self) -> Iterator[None]:
        mark = len(self.changes)
        try:
            yield
        finally:
            self.undo(mark)

    def undo(self, mark: int) -> None:
        while len(self.changes) > mark:
            node, key, removed = self.changes.pop()
            self.table.add(node, key, removed) if removed else self.table.remove(key)

    def stop(self, keys: Sequence[str]) -> None:
        for key in keys:
            machine = self.table.machines[self.table.allocation_rows[key]]
            self.changes.append((machine.node.key, key, machine.allocations[key]))
            self.table.remove(key)

    def start(self, group: GroupRequest, machine: Machine) -> None:
        self.spend(PLACEMENT_EFFORT + len(machine.allocations))
        key, work = next(self.keys), self.job.work_of(group)
        self.table.add(
            machine.node.key,
            key,
            PlacedAllocation(work, claim_on(machine, group, self.table.dialect), wanted_at=self.now),
        )
        self.changes.append((machine.node.key, key, None))

    def evictable(self, group: GroupRequest, machine: Machine) -> list[str]:
        """Returns the allocations on a node that a copy could evict, the lowest priority first."""
        rule, job = group.need.preemption, self.job.work_of(group)[:2]
        if not rule or rule.obstacle or group.need.room.cores:
            return []
        others = ((each.claim.priority, key) for key, each in machine.allocations.items() if each.work[:2] != job)
        return [key for _, key in sorted((p, key) for p, key in others if p is not None and p <= rule.up_to)]

    def place(self, groups: Sequence[GroupRequest], *, explain: bool = False) -> dict[WorkKey, GroupFit]:
        names = set(map(self.job.work_of, groups))
        self.stop([key for name, keys in self.present.items() if name not in names for key in keys])
        # The largest go first, since the small ones can use what they leave.
        scale = self.table.dialect.scale
        ordered = sorted(groups, key=lambda group: attrgetter(scale.memory, scale.cpu)(group.need.room), reverse=True)
        placers = [(NodePlacer if group.per_node else CountPlacer)(self, group) for group in ordered]
        # A group that shrinks can make room for one that was tried before it.
        while sum(placer.advance() for placer in placers) and len(placers) > 1:
            pass
        return {self.job.work_of(placer.group): placer.result(explain) for placer in placers}


class CountPlacer:
    """Places a group that asks for a number of copies. A present copy stops only if its replacement then fits."""

    def __init__(self, planner: Planner, group: GroupRequest) -> None:
        self.planner, self.group, self.table = planner, group, planner.table
        self.matcher = Matcher(group.need, self.table)
        self.old = list(planner.present.get(planner.job.work_of(group), ()))
        self.replaced, self.placed = len(self.old), 0
        self.canaries = group.canaries if self.old and group.copies else 0
        self.candidates: list[tuple[int, int, int]] = []
        self.copies: Counter[int] = Counter()
        self.evicted_on: set[int] = set()
        planner.stop(self.old[group.copies :])
        del self.old[group.copies :]

    def advance(self) -> int:
        """Places as many more copies as fit, and returns how many that was."""
        before = self.placed
        while self.placed < self.canaries and self.place_one():
            if self.placed == self.canaries:
                self.stop_old(self.canaries)
                del self.old[: self.canaries]
        while self.canaries <= self.placed < self.group.copies:
            mark = len(self.planner.changes)
            self.stop_old(1)
            if not self.place_one():
                self.planner.undo(mark)
                break
            del self.old[:1]
        return self.placed - before

    def place_one(self) -> bool:
        row = self.best_candidate()
        if row is None and (row := self.evict() if self.group.preempts else None) is None:
            return False
        self.planner.start(self.group, self.table.machines[row])
        self.copies[row] += 1
        self.placed += 1
        self.offer(row)
        return True

    def evict(self) -> int | None:
        """Stops work of a lower priority on the first node where that makes room, the lowest first."""
        need, assessment = self.group.need, Assessment(self.matcher)
        if not (need.preemption and assessment.held_up):
            return None
        outranked = assessment.occupancy.column(LOWEST_PRIORITY) <= need.preemption.up_to
        for row in (self.matcher.usable()[0] & outranked).nonzero()[0].tolist():
            machine = self.table.machines[row]
            self.planner.spend(PLACEMENT_EFFORT + len(machine.allocations))
            keys = self.planner.evictable(self.group, machine)
            if keys and not any(fit.capacity_obstacles(need, machine.without(*keys), self.table.dialect)):
                mark = len(self.planner.changes)
                for key in keys:
                    self.planner.stop([key])
                    self.planner.spend(ASSESSMENT_EFFORT + len(self.table) // 4)
                    if (fitting := Assessment(self.matcher).fitting) is not None and fitting[row]:
                        self.evicted_on.add(row)
                        return int(row)
                self.planner.undo(mark)
        return None

    def offer(self, row: int) -> None:
        """Adds a candidate. Schedulers prefer the node with the fewest copies of this group, and then the fullest."""
        if self.matcher.usable()[0][row]:
            heapq.heappush(
                self.candidates, (self.copies[row], free_memory(self.table.machines[row], self.table.dialect), row)
            )

    def best_candidate(self) -> int | None:
        need = self.group.need
        dialect = self.table.dialect
        # Under a rule about domains, a node's own allocations do not show whether it still fits.
        by_domain = need.peers or self.table.rules_repelling(need) or any(each.attribute for each in need.distinct)
        while self.candidates and not by_domain:
            row = heapq.heappop(self.candidates)[2]
            machine = self.table.machines[row]
            if not fit.occupancy_obstacles(need, machine, fit.spread_of(need, [machine], dialect), dialect):
                return row
        self.planner.spend(ASSESSMENT_EFFORT + 10 * len(need.rules) + len(self.table) // 4)
        self.candidates, fitting = [], Assessment(self.matcher).fitting
        for row in () if fitting is None else fitting.nonzero()[0][: FEW_CANDIDATES if need.peers else None].tolist():
            self.offer(row)
        self.planner.spend(5 * len(self.candidates))
        return heapq.heappop(self.candidates)[2] if self.candidates else None

    def stop_old(self, copies: int) -> None:
        rows = [self.table.allocation_rows[key] for key in self.old[:copies]]
        self.planner.stop(self.old[:copies])
        for row in rows if self.candidates else ():
            self.offer(row)

    def result(self, explain: bool) -> GroupFit:
        canary_waits = self.placed < self.canaries
        placed = 0 if canary_waits else min(self.placed, self.group.copies)
        found = GroupFit(self.group.copies, placed, self.replaced, None, canary_waits, len(self.evicted_on))
        if not explain or placed == self.group.copies:
            return found
        need, copies = self.group.need, self.group.copies
        if canary_waits:
            waiting, copies = self.canaries - self.placed, 0
        elif self.old:  # An update places its next copy only after the last, and a lower count would not help it.
            need, waiting, copies = replace(need, replaces=self.old[0]), 1, 0
        else:
            waiting = copies - placed
        if self.group.kind == SERVICE:
            need = replace(need, service_copies=waiting, service_count=copies)
        assessment = Assessment(Matcher(need, self.table))
        diagnosis = self.planner.diagnosis(assessment)
        if placed and diagnosis.explanation.reason is Reason.CAPACITY:
            later = diagnosis.explanation.verdict is not Verdict.CLEARS
            found = found._replace(partial_advice=(resizing_advice(assessment, later=later), count_advice(assessment)))
        return found._replace(diagnosis=diagnosis)


class NodePlacer:
    """Places a group that runs one copy on every node that matches, even on those that are too small."""

    def __init__(self, planner: Planner, group: GroupRequest) -> None:
        self.planner, self.group, self.table = planner, group, planner.table
        planner.spend(ASSESSMENT_EFFORT + 10 * len(group.need.rules) + len(self.table))
        mask = self.table.present
        for check in Matcher(group.need, self.table).empty_node_checks():
            mask = mask if check.kind is ObstacleKind.SIZE else mask & ~check.failing
        self.left = [self.table.machines[row] for row in mask.nonzero()[0].tolist()] if group.copies else []
        self.wanted = max(len(self.left), min(group.copies, 1))
        self.evicts_on = 0
        self.placed, self.replaced = 0, len(planner.present.get(planner.job.work_of(group), ()))
        planner.stop(planner.present.get(planner.job.work_of(group), ()))

    def obstacle_on(self, machine: Machine) -> ObstacleKind:
        self.planner.spend(PLACEMENT_EFFORT + len(machine.allocations) + 10 * len(self.group.need.rules))
        return fit.lowest(fit.obstacles(self.group.need, machine, {}, self.table.dialect))

    def advance(self) -> int:
        machines, self.left = self.left, []
        for machine in machines:
            if self.obstacle_on(machine) is ObstacleKind.NONE:
                self.planner.start(self.group, machine)
            elif (keys := self.planner.evictable(self.group, machine)) and self.obstacle_on(
                machine.without(*keys)
            ) is ObstacleKind.NONE:
                self.planner.stop(keys)
                self.planner.start(self.group, machine)
                self.evicts_on += 1
            else:
                self.left.append(machine)
        self.placed += len(machines) - len(self.left)
        return len(machines) - len(self.left)

    def result(self, explain: bool) -> GroupFit:
        found = GroupFit(self.wanted, self.placed, self.replaced, evicts_on=self.evicts_on)
        need, now = self.group.need, self.planner.now
        if not explain or self.placed == self.wanted:
            return found
        if not self.left:
            return found._replace(diagnosis=self.planner.diagnosis(Assessment(Matcher(need, self.table))))
        for machine in sorted(self.left, key=self.obstacle_on):
            self.planner.spend(5 * ASSESSMENT_EFFORT)
            diagnosis = diagnose(replace(need, node=machine.node.key), NodeTable(self.table.dialect, [machine]), now)
            if diagnosis.explanation.verdict is not Verdict.CLEARS:
                break
        return found._replace(diagnosis=diagnosis)


def free_memory(machine: Machine, dialect: Dialect) -> int:
    total: int = getattr(machine.node.shape.room, dialect.scale.memory)
    return total - machine.used[dialect.scale.memory]


def claim_on(machine: Machine, group: GroupRequest, dialect: Dialect) -> Claim:
    """Returns what one copy takes from a node that has room for it."""
    need = group.need
    room = replace(need.room, **dict(fit.requested_amounts(need, machine.node.shape)))
    ports, held = tuple(ports_on(machine, need, dialect)), tuple(devices_on(machine, need, dialect))
    apart = (rule for rule in need.peers if rule.relation is PeerRelation.APART)
    repels = tuple(replace(rule, relation=PeerRelation.REPELS) for rule in apart)
    return Claim(room, ports, held, group.kind, need.priority, labels=need.labels, repels=repels)


def ports_on(machine: Machine, need: Need, dialect: Dialect) -> Iterator[tuple[str, int]]:
    for port in need.ports:
        yield from ((address, port.number) for address in fit.free_addresses(machine, port, dialect)[:1])


def devices_on(machine: Machine, need: Need, dialect: Dialect) -> Iterator[tuple[str, int]]:
    free = fit.free_devices(machine) if need.devices else {}
    for kind, wanted in sorted(need.devices, key=lambda request: -request[1]):
        models = [name for name, left in free.items() if left >= wanted and dialect.is_model_of(name, kind)]
        if model := min(models, key=free.__getitem__, default=None):
            free[model] -= wanted
            yield model, wanted

"""Answers a question by replaying its window twice, without the change and with it."""

from collections.abc import Generator, Iterator

import numpy as np

from dashboard.delays.percentiles import Summary, of_values
from dashboard.history.changes import silences
from dashboard.history.periods import Period
from dashboard.limits.models import Limit, LimitKind, Mode, Per
from dashboard.whatif.cluster import PastSizes, ReplayedCluster
from dashboard.whatif.crowding import Floats, Slowdown, crowds, measure_slowdown
from dashboard.whatif.gate import ReplayedGate
from dashboard.whatif.past import Past
from dashboard.whatif.questions import Comparison, GateHolds, Question, ReplayProgress, Unanswerable
from dashboard.whatif.replay import PastReplay, ReplayedTimes
from dashboard.wording import counted

TOLERANCE = 0.25  # The replay is trusted if it comes within this share of what happened, or within `SLACK` seconds.
SLACK = 1
SHORTEST_HOLD = 0.05
FEW_STARTS = 20
MOST_HOSTS = 10_000  # With more, placing is not simulated.
MOST_ROUNDS = 3


def compare(question: Question, size: int) -> Iterator[ReplayProgress | Comparison]:
    """Yields its progress, and last the answer. The window has about `size` allocations."""
    yield ReplayProgress(0.05, "Reading the history")
    past = Past(question)
    for read in past.read():
        yield ReplayProgress(0.05 + 0.35 * min(read / max(size, 1), 1), "Reading the history")
    if not any(copy.counted for copy in past.copies):
        nothing = Summary(), Summary(), Summary()
        note = (
            "Nothing started in this window."
            if question.pool is None
            else "Nothing started in this pool in this window."
        )
        yield Comparison(*nothing, False, GateHolds(), GateHolds(), 0, None, [note])
        return
    yield from Experiment(past).steps()


def is_close(actual: Summary, replayed: Summary) -> bool:
    """A median may be near zero, so it may also be off by a small part of the p95."""
    slack = max(SLACK, (actual.p95 or 0) * TOLERANCE / 2)
    pairs = (actual.p95 or 0, replayed.p95 or 0), (actual.p50 or 0, replayed.p50 or 0)
    return all(abs(real - simulated) <= max(real * TOLERANCE, slack) for real, simulated in pairs)


class Experiment:
    def __init__(self, past: Past) -> None:
        self.past, self.question = past, past.question
        copies = past.copies
        self.counted = np.array([copy.counted for copy in copies])
        self.actual = np.array([copy.total for copy in copies])
        self.starting = np.array([copy.starting for copy in copies])
        self.saved = list(Limit.objects.filter(source=past.source, mode=Mode.ENFORCE))
        self.sizes = PastSizes(past)
        self.cluster = ReplayedCluster(past, self.sizes)
        simulable = len(self.cluster.hosts) <= MOST_HOSTS
        if self.question.nodes and not simulable:
            raise Unanswerable("since", f"This window has over {MOST_HOSTS:,} nodes. Choose a shorter one.")
        self.places = bool(self.question.nodes) or (simulable and past.source.gate.asks_per_allocation)
        self.in_order = False
        nodes = np.array([copy.node for copy in copies])
        self.crowds = crowds(nodes, np.array([copy.granted_at for copy in copies]), self.starting)

    def steps(self) -> Iterator[ReplayProgress | Comparison]:
        question = self.question
        cluster = ReplayedCluster(self.past, self.sizes, question.nodes) if question.nodes else self.cluster
        yield ReplayProgress(0.45, "Replaying the past as it was")
        replayed = self.replay_unchanged()
        yield ReplayProgress(0.65, "Replaying it with the change")
        gate = ReplayedGate(cluster, self.saved, question.limit)
        replay, slowdown = PastReplay(gate, places=self.places), self.slowdown() if question.limit else None
        if slowdown and gate.proposed:
            changed = yield from self.with_thinner_crowds(replay, slowdown, replayed)
        else:
            changed = replay.run(self.starting, in_order=self.in_order)
        actual, before, after = (of_values(t[self.counted]) for t in (self.actual, replayed.total, changed.total))
        yield Comparison(
            *(actual, before, after, is_close(actual, before), self.holds(replayed), self.holds(changed)),
            unstarted=int((self.counted & ~changed.started).sum()),
            crowding=slowdown.effect if slowdown else None,
            notes=[*cluster.notes, *self.notes(replay)],
        )

    def replay_unchanged(self) -> ReplayedTimes:
        replay = PastReplay(ReplayedGate(self.cluster, self.saved), places=self.places)
        self.in_order = self.places and self.past.source.pushed and replay.fits_better_in_order(self.starting)
        return replay.run(self.starting, in_order=self.in_order)

    def slowdown(self) -> Slowdown | None:
        numbers: dict[tuple[str, str], int] = {}
        jobs = np.array([numbers.setdefault(copy.job[:2], len(numbers)) for copy in self.past.copies])
        return measure_slowdown(jobs[self.counted], self.crowds[self.counted], self.starting[self.counted])

    def with_thinner_crowds(
        self, replay: PastReplay, slowdown: Slowdown, unchanged: ReplayedTimes
    ) -> Generator[ReplayProgress, None, ReplayedTimes]:
        """The crowds decide how long starts take, which decides the crowds. A few rounds bring the two together."""
        # Crowds are compared with the replay's own, so that a limit that holds nothing changes nothing.
        before = crowds(unchanged.hosts, unchanged.granted_at, self.starting)
        alone, limit = self.starting / slowdown.at(before), replay.gate.proposed
        starting: Floats = self.starting
        if limit and limit.kind == LimitKind.STARTING and limit.per == Per.NODE and not limit.selects_work:
            covered = [limit.pool in ("", node.pool) and limit.node in ("", node.name) for node in self.cluster.nodes]
            starting = alone * slowdown.at(np.minimum(before, np.where(covered, limit.max, np.inf)[unchanged.hosts]))
        # Unless starts have slots of their own, their lengths matter to a queue only as a part of the time on a node.
        on_nodes = sum(
            min(copy.ended_at, self.past.now) - copy.placed_at for copy in self.past.copies if not copy.job.service
        )
        negligible = 0 if any(each.until_started for each in replay.gate.slot_limits) else on_nodes / 100
        for number in range(1, MOST_ROUNDS + 1):
            times = replay.run(starting, in_order=self.in_order)
            tried, starting = starting, alone * slowdown.at(crowds(times.hosts, times.granted_at, starting))
            if np.abs(starting - tried).sum() <= max(tried.sum() / 20, negligible):
                return times._replace(total=(times.total + starting - tried).round(6))
            yield ReplayProgress(0.65 + 0.1 * number, "Counting the gain from smaller crowds")
        return times

    def holds(self, times: ReplayedTimes) -> GateHolds:
        held = times.at_gate[self.counted & (times.at_gate >= SHORTEST_HOLD)]
        return GateHolds(len(held), round(float(held.sum()), 3), round(float(held.max(initial=0)), 3))

    def notes(self, replay: PastReplay) -> Iterator[str]:
        past, question = self.past, self.question
        own = [copy for copy in past.copies if copy.counted]
        if len(own) < FEW_STARTS:
            yield f"The window has only {counted(len(own), 'start')}, so its figures say little about other times."
        if question.limit and not replay.gate.proposed:
            hint = " Enforce it to see what it would hold." if past.source.gate.applies else ""
            yield f"A watched limit holds nothing.{hint}"
        elif question.limit and (ungated := sum(not copy.job.gated for copy in own)):
            yield (
                f"A limit holds only work that asks the gate. {counted(ungated, 'start')} did not ask, "
                "and the replay assumes that all work would have."
            )
        if question.limit and question.viewer.restricted and (question.limit.namespace or question.limit.job):
            yield "The limit's namespace and job were matched against your teams' work alone."
        if kept := int((replay.kept_holds[self.counted] > 0).sum()):
            yield f"The time that {counted(kept, 'start')} spent at the gate is kept as it was, and is not replayed."
        if self.places and self.sizes.guessed_pools & {past.nodes[copy.node].pool for copy in own}:
            yield "Without sizes, a node is taken to hold as many copies as it ever did at once in this window."
        if stale := list(silences(past.source, Period(question.since, question.until))):
            yield f"The source was stale {counted(len(stale), 'time')} in this window, so some work may be missing."
        if question.viewer.visible(past.waits.filter(ended_at=None, reason="capacity")).exists():
            yield "Work that is still waiting to be placed is left out."

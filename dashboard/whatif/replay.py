"""Runs the copies of a past window through the simulator, with the times that they really took."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dashboard.simulate.model import Copy, Requirement, Timetable
from dashboard.simulate.simulator import simulate
from dashboard.whatif.crowding import Floats, Integers
from dashboard.whatif.gate import ReplayedGate
from dashboard.whatif.past import PastCopy

NO_SLOT = Requirement()
TRIAL = 5000  # This many copies decide which kind of scheduler a pushed source has.


class ReplayedTimes(NamedTuple):
    """Has an entry for each of the past's copies. One that never starts is taken to wait until the replay ends."""

    total: Floats
    at_gate: Floats
    granted_at: Floats
    started: np.ndarray
    hosts: Integers


class PastReplay:
    """Prepares one version of the past, which can then be run with different lengths of the starts.

    Unless `places` is set, each copy reaches its own node when it really did, and only the gate is simulated.
    """

    def __init__(self, gate: ReplayedGate, *, places: bool) -> None:
        self.gate, self.cluster, self.past, self.places = gate, gate.cluster, gate.cluster.past, places
        self.per_allocation = self.past.source.gate.asks_per_allocation
        self.builds = {} if places or self.per_allocation else self.find_builds()
        copies = self.past.copies
        self.entries = [self.entry(copy) for copy in copies]
        # The change takes effect at the window's start. A copy that already waits then keeps its place in the queue.
        wanted = np.array([entry.arrives_at for entry in self.entries])
        granted = np.array([entry.granted for entry in self.entries])
        self.arrivals = np.where(granted, wanted, np.maximum(wanted, self.past.question.since))
        self.order = np.lexsort((wanted, self.arrivals))
        self.wanted_at = np.array([copy.wanted_at for copy in copies])
        self.stalled = np.array([copy.stalled for copy in copies])
        self.kept_holds = np.array([0 if self.asks_again(copy) else copy.at_gate for copy in copies])
        dispatched = self.past.dispatched_pools if places else ()
        self.dispatched = np.array([self.past.nodes[copy.node].pool in dispatched for copy in copies])

    def find_builds(self) -> dict[int, tuple[PastCopy, float]]:
        """Returns each work's first copy and its last end. Work that asks as a whole has one slot for all that time."""
        steps = defaultdict(list)
        for copy in self.past.copies:
            steps[copy.work].append(copy)
        return {
            work: (min(copies, key=lambda copy: copy.placed_at), max(copy.ended_at for copy in copies))
            for work, copies in steps.items()
        }

    def asks_again(self, copy: PastCopy) -> bool:
        """Says whether the copy is replayed under the saved limits. Otherwise it is held for as long as it was."""
        modelled = self.per_allocation or bool(self.builds)
        return modelled and copy.job.gated and copy.ready_at >= self.past.limits_since

    def entry(self, copy: PastCopy) -> Copy:
        past, node, host = self.past, self.past.nodes[copy.node], copy.node
        granted_at, runs_for = copy.granted_at, copy.stalled + copy.runs_for
        if self.builds:
            first, ended_at = self.builds[copy.work]
            if copy is not first:
                return Copy(NO_SLOT, granted_at, 0, host=host, granted=True)
            runs_for = max(ended_at - granted_at - copy.starting, 0)
        room = self.cluster.sizes.needed(copy.job.size, node.pool, node.size) if self.places else ()
        if copy.carried:
            return Copy(Requirement(room), granted_at, runs_for, host=host, granted=True)
        asks = self.asks_again(copy)
        requirement = self.gate.requirement(copy.job, node.pool, room, asks)
        if granted_at < past.question.since:
            if copy.job.service and copy.node in self.cluster.removed:
                return Copy(requirement, granted_at, copy.ended_at - past.question.since)
            return Copy(requirement, granted_at, runs_for, host=host, granted=True)
        arrives_at = granted_at - copy.at_gate * asks
        if not self.places:
            return Copy(requirement, arrives_at, runs_for, host=host)
        if asks or not copy.at_gate:
            arrives_at = min(copy.ready_at + past.latency, arrives_at)
        return Copy(requirement, arrives_at, runs_for + past.latency, preferred=host)

    def timetable(self, starting: Floats, chosen: Integers, *, in_order: bool) -> Timetable:
        timeout, copies = self.gate.start_timeout, []
        for number, arrives_at, length in zip(
            *(column.tolist() for column in (chosen, self.arrivals[chosen], starting[chosen])), strict=True
        ):
            requirement, _, runs_for, _, host, granted, preferred = self.entries[number]
            starts_in = min(length, timeout)
            copies.append(
                Copy(requirement, arrives_at, runs_for + length - starts_in, starts_in, host, granted, preferred)
            )
        return simulate(self.gate.hosts, copies, self.gate.slot_limits, in_order=in_order)

    def fits_better_in_order(self, starting: Floats) -> bool:
        """Tries the scheduler with and without overtaking, on the window's busiest stretch and what then ran."""
        copies = self.past.copies
        really = np.array([copy.granted_at for copy in copies])
        waited = np.maximum(really - self.arrivals, 0)[self.order].cumsum()
        first = int((waited[TRIAL:] - waited[:-TRIAL]).argmax()) if len(waited) > TRIAL else 0
        earlier, begins = self.order[:first], self.arrivals[self.order[first]]
        unfinished = earlier[np.array([copy.ended_at for copy in copies])[earlier] > begins]
        chosen = np.concatenate([unfinished, self.order[first : first + TRIAL]])

        def error(in_order: bool) -> float:
            granted = np.minimum(self.timetable(starting, chosen, in_order=in_order).granted_at, self.past.now)
            return float(np.abs(granted - really[chosen]).sum())

        return error(in_order=True) < error(in_order=False)

    def run(self, starting: Floats, *, in_order: bool) -> ReplayedTimes:
        timetable = self.timetable(starting, self.order, in_order=in_order)
        back = self.order.argsort()
        placed, granted_at = np.array(timetable.placed_at)[back], np.array(timetable.granted_at)[back]
        started = np.isfinite(granted_at)
        end = max(self.past.now, self.arrivals.max(), granted_at[started].max(initial=0))
        placed, granted_at = np.minimum(placed, end), np.minimum(granted_at, end)
        at_gate = granted_at - np.where(self.dispatched, self.arrivals, placed) + self.kept_holds
        # A difference of Unix times is only good to the microsecond.
        total = np.maximum(granted_at - self.wanted_at + starting + self.stalled, 0).round(6)
        hosts = np.array([host or 0 for host in timetable.hosts])[back]
        return ReplayedTimes(total, at_gate, granted_at, started, hosts)

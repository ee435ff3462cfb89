"""Keeps a task's CPU raised for as long as its process is younger than the boost that it asked for.

The booster acts on current state and not on events, so it needs no notice of a start, a restart or a change of the
maximum.
A cgroup's usual values are in the journal before it is raised.
"""

import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dashboard.client.boosting.cgroups import CgroupTree, Process, oldest_process
from dashboard.client.boosting.journal import Ending, Journal, JournalEntry
from dashboard.client.boosting.task_meta import BoostableTask, BoostRequest, CpuSize
from dashboard.wording import printable

log = logging.getLogger(__name__)
SKIPPED_STEPS = 4  # A task that is past its boost is checked on one step in five, to see whether it has restarted.


@dataclass
class WatchedTask:
    ask: BoostRequest
    places: list[Path]
    cgroup: Path | None = None
    process: Process | None = None
    refused: Process | None = None  # The cgroup could not be raised for this process.
    steps_to_skip: int = 0  # The task is skipped for this many steps.

    def find_process(self) -> None:
        known, self.process = self.process, None
        for place in self.places:
            if found := oldest_process(place, known):
                self.cgroup, self.process = place, found
                return


class Booster:
    def __init__(self, tree: CgroupTree, journal: Journal) -> None:
        self.tree, self.journal, self.state = tree, journal, journal.state
        self.node = ""
        self.watches: dict[BoostableTask, WatchedTask] = {}
        self.report_due = False  # This is true when there is something to report to whywait, or to ask it.

    def watch(self, requests: Mapping[BoostableTask, BoostRequest]) -> None:
        self.report_due |= bool(requests.keys() - self.watches.keys())
        known, self.watches = self.watches, {}
        for task, ask in requests.items():
            self.watches[task] = known.get(task) or WatchedTask(ask, [] if ask.in_docker else self.tree.of_task(task))
            self.watches[task].ask = ask

    @property
    def needs_container(self) -> bool:
        return bool(self.state.maximum) and any(w.ask.in_docker and not w.process for w in self.watches.values())

    def note_containers(self, containers: Mapping[BoostableTask, str]) -> None:
        for task, watch in self.watches.items():
            if watch.ask.in_docker and task in containers:
                watch.places = self.tree.of_container(containers[task])

    def due(self, watch: WatchedTask) -> CpuSize | None:
        """Returns the factor that the operator allows the task, and the seconds of boost that it has left."""
        if not (self.state.maximum and watch.process):
            return None
        factor, seconds = map(min, watch.ask.size, self.state.maximum)
        left = seconds - watch.process.age
        return CpuSize(factor, left) if left > 0 else None

    def step(self) -> None:
        active = {boost.task: boost for boost in self.state.active}
        for task in active.keys() - self.watches.keys():
            gone = not any(oldest_process(Path(change.path).parent, None) for change in active[task].changes)
            self.end(active[task], "task_ended" if gone else "withdrawn")
        for task, watch in self.watches.items():
            if watch.steps_to_skip:
                watch.steps_to_skip -= 1
                continue
            before = watch.process
            watch.find_process()
            due = self.due(watch)
            if boost := active.get(task):
                if ending := self.ending(boost, watch, due, restarted=watch.process != before):
                    self.end(boost, ending)
            # Nomad may still be setting up the cgroup of a process that is seen for the first time.
            elif due and watch.process == before and watch.process != watch.refused:
                self.begin(task, watch, due)
            elif watch.process and not due:
                watch.steps_to_skip = SKIPPED_STEPS

    def ending(self, boost: JournalEntry, watch: WatchedTask, due: CpuSize | None, restarted: bool) -> Ending | None:
        if restarted:
            return "task_ended"
        if not all(change.holds(change.raised) for change in boost.changes):
            return "overwritten"
        if due is None:
            return "elapsed" if time.time() > boost.until - 1 else "withdrawn"
        unchanged = due.factor == boost.factor and abs(time.time() + due.seconds - boost.until) < 1
        return None if unchanged else "withdrawn"

    def begin(self, task: BoostableTask, watch: WatchedTask, due: CpuSize) -> None:
        assert watch.cgroup
        now = time.time()
        boost = JournalEntry(uuid.uuid4().hex, self.node, task, watch.ask, due.factor, [], now, now + due.seconds)
        self.state.active.append(boost)
        try:
            boost.changes = list(self.tree.changes(watch.cgroup, due.factor))
            self.journal.save()
        except (OSError, ValueError) as error:
            boost.changes = []
            log.warning("Cannot boost %s: %s", printable(str(task)), printable(str(error)))
        for change in list(boost.changes):
            try:
                change.swap(change.usual, change.raised)
            except OSError as error:  # For example, cgroup v1 refuses a quota above the parent's.
                boost.changes.remove(change)
                log.warning("Cannot raise the %s of %s: %s", change.kind, printable(str(task)), error.strerror)
        if boost.changes:
            self.report_due = True
            log.info("Boosted %s by %g for %.1f s.", printable(str(task)), *due)
        else:
            self.state.active.remove(boost)
            watch.refused = watch.process

    def end(self, boost: JournalEntry, ending: Ending) -> None:
        for change in boost.changes:
            with suppress(OSError):  # The cgroup may go at any moment.
                change.swap(change.raised, change.usual)
        if any(change.holds(change.raised) for change in boost.changes):
            return  # The boost stays in the journal, and is tried again.
        boost.ended_at, boost.ending = time.time(), ending
        self.state.active.remove(boost)
        self.state.unreported.append(boost)
        self.report_due = True
        self.save_journal()
        log.info("Restored %s (%s).", printable(str(boost.task)), ending.replace("_", " "))

    def end_all(self, ending: Ending) -> None:
        for boost in list(self.state.active):
            self.end(boost, ending)

    def save_journal(self) -> None:
        try:
            self.journal.save()
        except OSError as error:
            log.warning("Cannot write %s: %s", self.journal.path, error.strerror)

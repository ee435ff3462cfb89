"""Prepares the work that is in a wait's way for one reader: sized, ordered, grouped, and unnamed where it must be."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dashboard.explain.others import ANOTHER_TEAM
from dashboard.explain.reasons import USUAL
from dashboard.explain.units import cpu_of, scale_of, total_room
from dashboard.facts import Reason, Room, Verdict
from dashboard.ledger.models import AllocationRecord, WorkRecord
from dashboard.wording import listed

MOST_LABELS = 10


class SizedHolder(NamedTuple):
    """Describes one work's copies on one node. `work` is None for work that the reader may not see."""

    work: WorkRecord | None
    node: str
    copies: int
    labels: Sequence[str] = ()
    room: Room = Room()  # The copies hold this much together.
    kind: str = ""
    stuck: Reason | None = None  # A copy waits itself for this reason, which is not known to clear.

    @property
    def job(self) -> str:
        return self.work.job if self.work else ANOTHER_TEAM

    @property
    def cpu(self) -> int | None:
        return self.room.cpu or None

    @property
    def millicores(self) -> int | None:
        return self.room.millicores or None

    @property
    def memory(self) -> int | None:
        return self.room.memory or None

    @property
    def memory_unit(self) -> str:
        return scale_of(self.room).memory_unit


class HolderGroup(NamedTuple):
    """A group sums a job's holders over all nodes, together with those of the jobs dispatched from it."""

    total: SizedHolder  # Its work is one that is stuck, if any is.
    dispatches: int

    @property
    def stuck_label(self) -> str:
        return USUAL[self.total.stuck].label if self.total.stuck else ""


def holder_of(node: str, rows: Sequence[AllocationRecord]) -> SizedHolder:
    """Sums allocations of one work."""
    claims = [row.claim for row in rows]
    waits = (waiting for row in rows if (waiting := row.waiting) and waiting.verdict is not Verdict.CLEARS)
    labels = sorted({row.label for row in rows} - {""})[:MOST_LABELS]
    room, stuck = total_room(claim.room for claim in claims), next((waiting.reason for waiting in waits), None)
    return SizedHolder(rows[0].work, node, len(rows), labels, room, claims[0].kind, stuck)


def for_reader(holders: Iterable[SizedHolder], sees: Callable[[str], bool]) -> list[SizedHolder]:
    """Merges the holders that the reader may not see into one unnamed holder for each node."""
    shown: list[SizedHolder] = []
    hidden: dict[str, list[SizedHolder]] = {}
    for holder in holders:
        if holder.work and sees(holder.work.namespace):
            shown.append(holder)
        else:
            hidden.setdefault(holder.node, []).append(holder)
    return shown + [
        SizedHolder(None, node, sum(each.copies for each in group), (), total_room(each.room for each in group))
        for node, group in hidden.items()
    ]


def size_of(holder: SizedHolder, lacking: str) -> tuple[int, int, int]:
    return getattr(holder.room, lacking), holder.room.memory, cpu_of(holder.room)


def grouped(holders: Iterable[SizedHolder], lacking: str) -> list[HolderGroup]:
    """Returns the groups, with those that hold most of the `lacking` resource first."""
    by_job: dict[tuple[str, str, str] | None, list[SizedHolder]] = {}
    for holder in holders:
        work = holder.work
        by_job.setdefault((work.namespace, work.family, work.name) if work else None, []).append(holder)
    groups = []
    for members in by_job.values():
        total = next((member for member in members if member.stuck), members[0])._replace(
            node=listed(sorted({member.node for member in members} - {""})),
            copies=sum(member.copies for member in members),
            labels=sorted({label for member in members for label in member.labels}),
            room=total_room(member.room for member in members),
        )
        groups.append(HolderGroup(total, len({member.job for member in members})))
    return sorted(groups, key=lambda group: size_of(group.total, lacking), reverse=True)

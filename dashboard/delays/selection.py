"""Describes which work a query about delays covers, and over what time."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from django.db.models import F, Q, QuerySet

from dashboard.common.viewer import READER, Viewer
from dashboard.delays.models import DAY, HOUR, KEPT_FOR, MINUTE, Sample
from dashboard.ledger.models import NodeRecord, Source, WaitRecord, WorkRecord
from dashboard.ledger.querysets import of_job, unindexed

Row = TypeVar("Row", Sample, WaitRecord)


class Selection(NamedTuple):
    """Chooses work by its sources and by exact names. An empty name matches anything."""

    sources: Sequence[Source]
    pool: str = ""
    namespace: str = ""
    job: str = ""  # This also covers the jobs dispatched or launched from it.
    node: str = ""
    viewer: Viewer = READER  # Only the work that this viewer sees is chosen.

    @property
    def names_work(self) -> bool:
        """Says whether only some work is chosen, so that sums over all work cannot serve."""
        return bool(self.namespace or self.job) or self.viewer.restricted

    @property
    def in_pool(self) -> Q:
        return Q(pool=self.pool) if self.pool else Q()

    def visible_to(self, viewer: Viewer) -> "Selection":
        return self._replace(
            sources=[source for source in self.sources if viewer.sees_source(source.pk)], viewer=viewer
        )

    def among(self, rows: QuerySet[Row]) -> QuerySet[Row]:
        """Narrows the rows to this selection, and gives their source's id the alias `origin`."""
        # With a job, a node or a team, SQLite must not choose the index on the source, which narrows far less.
        rows = rows.alias(
            origin=unindexed("source") if self.job or self.node or self.viewer.restricted else F("source")
        )
        test = self.in_pool & Q(origin__in=[source.pk for source in self.sources])
        if self.namespace:
            test &= Q(work__namespace=self.namespace)
        if self.job:
            test &= Q(work__in=WorkRecord.objects.filter(of_job(self.job)))
        if self.node:
            test &= Q(node__in=NodeRecord.objects.filter(name=self.node))
        return self.viewer.visible(rows, "origin").filter(test)

    def samples(self, since: float | None = None, until: float | None = None) -> QuerySet[Sample]:
        test = Q(pk__in=[])
        for source in self.sources:
            test |= Q(origin=source.pk, started_at__gte=beginning(source, since, until))
        return self.among(Sample.objects.all()).filter(test, Q() if until is None else Q(started_at__lt=until))


def beginning(source: Source, since: float | None, until: float | None) -> float:
    """Returns `since`, which defaults to a day before `until` or before the source's current time."""
    return since if since is not None else (source.now if until is None else until) - DAY


class Window(NamedTuple):
    """A window is a run of equal time steps, the last of which is still in progress at `end`."""

    start: int
    end: float
    step: int
    span: int  # Roll-ups of this span serve the window. It divides the step.
    length: int = 0  # This length was asked for, before the start was rounded back to a whole step.
    past: bool = False  # The window ends before the present, on a whole step.

    @classmethod
    def ending(cls, end: float, length: int, step: int, span: int) -> "Window":
        return cls(int((end - length) // step * step), end, step, span, length)

    @property
    def starts(self) -> range:
        return range(self.start, int(self.end) + (not self.past), self.step)

    @property
    def edges(self) -> list[int]:
        return [*self.starts, self.starts[-1] + self.step]


class Range(NamedTuple):
    label: str
    length: int
    step: int
    span: int

    def ending(self, end: float) -> Window:
        return Window.ending(end, self.length, self.step, self.span)


RANGES = {
    "1h": Range("1 hour", HOUR, 2 * MINUTE, MINUTE),
    "6h": Range("6 hours", 6 * HOUR, 10 * MINUTE, MINUTE),
    "24h": Range("24 hours", DAY, HOUR, HOUR),
    "7d": Range("7 days", 7 * DAY, 6 * HOUR, 6 * HOUR),
    "30d": Range("30 days", 30 * DAY, DAY, DAY),
    "90d": Range("90 days", 90 * DAY, DAY, DAY),
    "1y": Range("1 year", 365 * DAY, 5 * DAY, DAY),
}


def rolled_up(since: float, until: float, now: float) -> Window:
    """Returns the smallest window that holds the given one, in the finest steps that roll-ups still have for it."""
    chosen = next((each for each in RANGES.values() if now - since <= each.length + 1), RANGES["1y"])
    if until >= now and abs(now - since - chosen.length) <= 1:
        return chosen.ending(now)
    step = chosen.step if until - since > 90 * DAY else chosen.span
    start = int(max(since, min(until, now - KEPT_FOR[DAY]) - 1) // step * step)
    end = int(-(-until // step) * step)
    return Window(start, min(end, now), step, chosen.span, past=end < now)

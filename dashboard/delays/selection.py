"""Which work a reader asks about, and over what time."""

from collections.abc import Sequence
from typing import NamedTuple

from django.db.models import Q, QuerySet

from dashboard.delays.models import DAY, Sample
from dashboard.ledger.models import Node, Source, Work
from dashboard.ledger.reading import of_job


class Selection(NamedTuple):
    """An empty name matches anything."""

    sources: Sequence[Source]
    pool: str = ""
    namespace: str = ""
    job: str = ""  # Covers the jobs dispatched or launched from it.
    node: str = ""

    @property
    def names_work(self) -> bool:
        return bool(self.namespace or self.job)

    @property
    def in_pool(self) -> Q:
        return Q(pool=self.pool) if self.pool else Q()

    @property
    def rows(self) -> Q:
        """For rows with a pool, a work and a node. It leaves the sources to the caller."""
        test = self.in_pool
        if self.namespace:
            test &= Q(work__namespace=self.namespace)
        if self.job:
            test &= Q(work__in=Work.objects.filter(of_job(self.job)))
        if self.node:
            test &= Q(node__in=Node.objects.filter(name=self.node))
        return test

    def samples(self, since: float | None = None, until: float | None = None) -> QuerySet[Sample]:
        """Those that started from `since` and before `until`. By default, in the last day of each source's clock."""
        test = Q(pk__in=[])
        for source in self.sources:
            start = since if since is not None else (source.now if until is None else until) - DAY
            test |= Q(source=source, started_at__gte=start)
        return Sample.objects.filter(test, self.rows, Q() if until is None else Q(started_at__lt=until))


class Window(NamedTuple):
    """Steps of equal length, the last of which is still going on at `end`."""

    start: int
    end: float
    step: int
    span: int  # Of the roll-ups that serve it. It divides the step.

    @classmethod
    def ending(cls, end: float, length: int, step: int, span: int) -> "Window":
        return cls(int((end - length) // step * step), end, step, span)

    @property
    def starts(self) -> range:
        return range(self.start, int(self.end) + 1, self.step)

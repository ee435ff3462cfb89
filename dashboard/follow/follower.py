"""Runs one source's connector, restarts it when it fails, and passes its facts to `ingest`."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress

from django.db import Error as DatabaseError

from dashboard.common.bursts import bursts
from dashboard.common.live import in_thread
from dashboard.facts import Census, Fact, WorkKey
from dashboard.follow import leases
from dashboard.ingest import FOLLOWER_BATCH, LeaseLost, ingest
from dashboard.ledger import run_times
from dashboard.ledger.bulk import batches
from dashboard.ledger.missed_placements import missed_queues
from dashboard.ledger.models import Source, SourceState
from dashboard.limits import gate
from dashboard.limits.models import Stage
from dashboard.retention import ingestion
from dashboard.retention.models import FailureRecord
from dashboard.sources.base import Refused, SourceError
from dashboard.wording import clipped, printable

log = logging.getLogger(__name__)
LONGEST_PAUSE = 8
REPORT_EVERY = 4
FACTS_AT_ONCE = 5000


class Follower:
    """A follower is the `Feed` to which a connector sends its facts and its state."""

    def __init__(self, source: Source, name: str) -> None:
        self.source = source
        self.name = name
        self.write_lock = asyncio.Lock()
        self.reported: tuple[SourceState, str] | None = None
        self.reported_at = 0.0

    async def run(self) -> None:
        follow, pause = self.source.connector.follow, 0.5
        while follow:
            began = time.monotonic()
            try:
                await follow(self.source.settings, self)
            except Exception as raised:
                error = first_of(raised)
                if isinstance(error, LeaseLost | Source.DoesNotExist):
                    return
                with suppress(DatabaseError):
                    await self.report(
                        SourceState.REFUSED if isinstance(error, Refused) else SourceState.STALE, self.describe(error)
                    )
            pause = 0.5 if time.monotonic() - began > 30 else min(pause * 2, LONGEST_PAUSE)
            await asyncio.sleep(pause)

    def describe(self, error: BaseException) -> str:
        if isinstance(error, SourceError):
            return clipped(str(error), 600)
        if isinstance(error, DatabaseError):
            log.warning("%s: the database failed: %s", self.source, error)
            return "whywait could not write to its database, and will catch up."
        log.error("%s: its connector failed", self.source, exc_info=error)
        return "Its connector failed, and is being restarted. whywait's log has the details."

    async def send(self, facts: Sequence[Fact]) -> None:
        if not facts:
            return
        async with self.write_lock:
            if census := next((fact for fact in facts if isinstance(fact, Census)), None):
                facts = [*await in_thread(missed_queues, self.source.pk, facts, census), *facts]
            # The supervisor renews no lease while it waits for a follower to stop, so no one write may be long.
            for batch in batches(facts, FACTS_AT_ONCE):
                writing = asyncio.ensure_future(in_thread(ingest, self.source.pk, batch, self.name))
                try:
                    with bursts.writing() if len(batch) > FOLLOWER_BATCH else nullcontext():
                        await asyncio.shield(writing)
                except asyncio.CancelledError:
                    # A thread cannot be stopped, and the next connection's facts must not overtake these.
                    await asyncio.gather(writing, return_exceptions=True)
                    raise

    async def heard(self, detail: str = "") -> None:
        await self.report(SourceState.LIVE, detail)

    async def behind(self, detail: str) -> None:
        await self.report(SourceState.STALE, detail)

    async def kept_logs(self, allocations: Collection[str]) -> set[str]:
        return await in_thread(ingestion.kept_logs, self.source, allocations)

    async def has_failure(self, work: WorkKey, since: float) -> bool:
        kept = FailureRecord.objects.filter(source=self.source, failed_at__gte=since, **work._asdict())
        return await in_thread(kept.exists)

    async def recent_successes(self) -> list[tuple[WorkKey, float]]:
        return await in_thread(run_times.recent_successes, self.source.pk)

    async def ask_gate(self, work: WorkKey, allocation: str) -> bool:
        ticket = await in_thread(gate.acquire, self.source.pk, gate.Ask(work, allocation))
        return ticket.stage != Stage.WAITING

    async def report(self, state: SourceState, detail: str) -> None:
        changed = (state, detail) != self.reported
        if not changed and time.monotonic() < self.reported_at + REPORT_EVERY:
            return
        await in_thread(leases.report, self.source.pk, self.name, state, detail, changed=changed)
        if changed and not (self.reported and self.reported[0] is state is SourceState.LIVE):
            log.info("%s is %s. %s", self.source, state, printable(detail))
        self.reported, self.reported_at = (state, detail), time.monotonic()


def first_of(error: BaseException) -> BaseException:
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error

"""Makes the few requests for details that neither the stream nor the lists carry, such as a check's last result.

Only work that is held up asks for them, they are rationed, and an explanation must do without one that is refused.
"""

import asyncio
import heapq
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple

import httpx

from dashboard.sources.nomad import parsing

TimerKey = str | tuple[str, str]  # A key is an allocation's id, or a job's namespace and name.

ROUND_EVERY = 2.0
PER_ROUND = 8
LONGEST_PAUSE = 120.0
TIMEOUT = 5.0
LARGEST_ANSWER = 4 * 1024 * 1024
NOT_FOUND = "not found"


class Lookup(NamedTuple):
    path: str
    kind: Any  # The answer is parsed as this type.
    namespace: str
    job: str = ""


class LookupAnswer(NamedTuple):
    lookup: Lookup
    value: object  # This is the parsed answer, `NOT_FOUND`, or None if Nomad gave none.


class Lookups:
    """Holds the lookups that allocations and jobs depend on, and their latest answers."""

    def __init__(self) -> None:
        self.askers: dict[Lookup, set[TimerKey]] = {}
        self.asked: dict[TimerKey, Collection[Lookup]] = {}
        self.answers: dict[Lookup, Any] = {}

    def set(self, asker: TimerKey, lookups: Collection[Lookup]) -> None:
        """Replaces the lookups that an allocation or a job depends on."""
        for lookup in self.asked.pop(asker, ()):
            if lookup not in lookups:
                self.askers[lookup].discard(asker)
                if not self.askers[lookup]:
                    del self.askers[lookup]
                    self.answers.pop(lookup, None)
        if lookups:
            self.asked[asker] = lookups
            for lookup in lookups:
                self.askers.setdefault(lookup, set()).add(asker)

    def store(self, answer: LookupAnswer) -> Collection[TimerKey]:
        """Keeps an answer, and returns those who asked for it if it is news."""
        if answer.lookup not in self.askers or self.answers.get(answer.lookup) == answer.value:
            return ()
        self.answers[answer.lookup] = answer.value
        return self.askers[answer.lookup]


async def fetch(client: httpx.AsyncClient, lookup: Lookup) -> LookupAnswer:
    params = {"namespace": lookup.namespace} | ({"job_id": lookup.job} if lookup.job else {})
    body = bytearray()
    try:
        async with asyncio.timeout(TIMEOUT), client.stream("GET", f"/v1/{lookup.path}", params=params) as reply:
            if not reply.is_success:
                return LookupAnswer(lookup, NOT_FOUND if reply.status_code == 404 else None)
            async for chunk in reply.aiter_bytes():
                body += chunk
                if len(body) > LARGEST_ANSWER:
                    return LookupAnswer(lookup, None)
        return LookupAnswer(lookup, parsing.decode(bytes(body), lookup.kind))
    except (httpx.HTTPError, OSError, *parsing.MALFORMED):
        return LookupAnswer(lookup, None)


async def keep_answered(
    client: httpx.AsyncClient, lookups: Lookups, deliver: Callable[[LookupAnswer], Awaitable[None]]
) -> None:
    """Repeats each lookup for as long as it is wanted, and less often the older it is."""
    times: dict[Lookup, tuple[float, float]] = {}  # Each pair is when a lookup is next due and when it was first seen.
    while True:
        await asyncio.sleep(ROUND_EVERY)
        now = time.monotonic()
        # This reads a copy, because another thread changes the original.
        times = {lookup: times.get(lookup, (now, now)) for lookup in lookups.askers.copy()}
        due = [lookup for lookup in heapq.nsmallest(PER_ROUND, times, key=times.__getitem__) if times[lookup][0] <= now]
        for answer in await asyncio.gather(*(fetch(client, lookup) for lookup in due)):
            _, first = times[answer.lookup]
            times[answer.lookup] = now + min((now - first) / 4, LONGEST_PAUSE), first
            await deliver(answer)

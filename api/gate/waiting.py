"""Handles an accepted gate request: it asks for a slot, waits on the event loop, and reads the answer."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from cachetools import TTLCache

from api.gate import answers, repeats
from api.gate.answers import Answer
from api.gate.batching import Batcher
from api.gate.polling import TicketPoller
from api.gate.repeats import Credential, Repeat
from dashboard.common import live
from dashboard.common.threads import DatabaseThreads
from dashboard.limits import gate
from dashboard.limits.models import LONGEST_LINE, Ticket
from dashboard.limits.transaction import PLACE_KEPT

T = TypeVar("T")
R = TypeVar("R")
# Clients give up 5 seconds after their `wait`, and then run without a slot. They are answered before that.
LONGEST_OVERRUN = 3


class OpenRequest:
    def __init__(self, fingerprint: bytes, disconnected: asyncio.Future[Any]) -> None:
        self.fingerprint, self.disconnected = fingerprint, disconnected
        self.began = time.monotonic()

    def seconds_left(self, wait: float) -> float:
        return self.began + wait - time.monotonic()

    async def until(self, step: asyncio.Future[Any], wait: float) -> None:
        """Waits until the step is done, the client disconnects, or it is time to tell it that whywait is busy."""
        timeout = max(self.seconds_left(wait + LONGEST_OVERRUN), 0)
        await asyncio.wait([step, self.disconnected], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


class WaitingRequests:
    """Holds a process's open requests, and batches each step of theirs that needs the database."""

    def __init__(self) -> None:
        self.readers, self.writers = DatabaseThreads("gate-reader", 2), DatabaseThreads("gate-writer", 4)
        self.poller = TicketPoller()
        # These requests were answered "not yet", and are expected again. The keys are their fingerprints.
        self.expected: TTLCache[bytes, Repeat] = TTLCache(LONGEST_LINE, PLACE_KEPT)
        self.checks = Batcher(repeats.still_valid, self.readers, longest_pause=0.5)
        self.answer_reads = Batcher(answers.current_answers, self.readers, longest_pause=0.5)
        self.by_source: dict[tuple[object, int], Batcher[Any, Any]] = {}

    def batcher(
        self,
        function: Callable[[int, Sequence[T]], Sequence[R]],
        source_id: int,
        threads: DatabaseThreads,
        pause: float,
    ) -> Batcher[T, R]:
        """Returns the function's batcher for a source. Each source has its own, so a locked one holds up no other."""
        if (function, source_id) not in self.by_source:
            self.by_source[function, source_id] = Batcher(partial(function, source_id), threads, pause)
        return self.by_source[function, source_id]

    async def ask(self, request: OpenRequest, source_id: int, ask: gate.Ask, credential: Credential | None) -> Answer:
        acquisitions = self.batcher(answers.acquire, source_id, self.writers, 0)
        result = acquisitions.submit(ask)
        try:
            await request.until(result, ask.wait)
            # A slow gate keeps its clients waiting. A gate that cannot write at all must fail, so that they start.
            if not result.done() and (request.disconnected.done() or not acquisitions.failing):
                result.cancel()
                return await self.answer_without_lock(source_id, ask)
            ticket, answer = await result
        finally:
            result.cancel()
        if answer.status != 202:
            return answer
        if ticket.pk is None:  # The line is full.
            await asyncio.wait([request.disconnected], timeout=request.seconds_left(ask.wait))
            return answer
        if ask.wait:
            answer = await self.hold(request, ticket, ask.wait, ticket.expires_at or 0, answer)
        if credential and answer.status == 202:
            self.expected[request.fingerprint] = Repeat(credential, ticket, answer)
        return answer

    async def answer_without_lock(self, source_id: int, ask: gate.Ask) -> Answer:
        """Answers without writing. The client assumes that its place or grant was renewed, so that is written later."""
        ticket, answer = await self.batcher(answers.interim_answers, source_id, self.readers, 0.25).submit(ask)
        if ticket:
            self.renew_later(ticket, gate.Renewal(ticket.pk, math.ceil(time.time() + PLACE_KEPT), ttl=ask.ttl))
        return answer

    async def ask_again(self, request: OpenRequest, wait: float) -> Answer | None:
        """Returns None unless the request repeats one whose ticket still waits."""
        repeat = self.expected.pop(request.fingerprint, None)
        if repeat is None or not await self.checks.submit(repeat):
            return None
        expires_at = math.ceil(time.time() + max(request.seconds_left(wait), 0) + PLACE_KEPT)
        self.renew_later(repeat.ticket, gate.Renewal(repeat.ticket.pk, expires_at))
        answer = await self.hold(request, repeat.ticket, wait, expires_at, repeat.last_answer)
        if answer.status == 202:
            self.expected[request.fingerprint] = repeat._replace(last_answer=answer)
        return answer

    async def hold(self, request: OpenRequest, ticket: Ticket, wait: float, expires_at: float, last: Answer) -> Answer:
        """Waits until the ticket leaves the line, the time is up or the client disconnects."""
        with live.subscribe(ticket.topic) as woken, live.subscribe(ticket.grant_topic) as granted:
            request.disconnected.add_done_callback(lambda _: woken.set())
            # A timeout would raise an exception, whose traceback is left for the garbage collector.
            time_up = asyncio.get_running_loop().call_later(request.seconds_left(wait), woken.set)
            try:
                with self.poller.watching(ticket, woken):
                    await woken.wait()
            except asyncio.CancelledError:
                # The server is stopping. The ticket keeps its place, and any other server can serve it.
                return last
            finally:
                time_up.cancel()
        if request.disconnected.done():
            self.renew_later(ticket, gate.Renewal(ticket.pk, time.time() + PLACE_KEPT, instead_of=expires_at))
            return last
        if granted.is_set() and request.seconds_left(wait) > 0:
            return answers.granted(ticket)
        return await self.answer_reads.submit(ticket.pk)

    def renew_later(self, ticket: Ticket, renewal: gate.Renewal) -> None:
        """Renews a ticket in the background. If that fails, it is near expiry when its client next asks in full."""
        written = self.batcher(gate.renew_places, ticket.source_id, self.writers, 3).submit(renewal)
        written.add_done_callback(lambda result: result.cancelled() or result.exception())

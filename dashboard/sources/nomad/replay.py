"""Replays a saved Nomad event stream and gives the facts that following it live would have given."""

import codecs
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dashboard.explain.tracking import REWORDINGS
from dashboard.facts import Fact
from dashboard.sources.base import SourceError
from dashboard.sources.nomad import parsing, wire
from dashboard.sources.nomad.region import RegionState
from dashboard.wording import duration

NOT_A_STREAM = 'This is not a Nomad event stream, whose lines look like {"Events":[...],"Index":1}.'
# This many bad lines may precede the first good one, because a capture can begin in mid-line or with headers.
MAX_LEADING_BAD_LINES = 20
# The cost of reviews grows with the number of needs times the recorded seconds. They get this budget, so that an
# import's time stays proportional to its length.
FREE_EFFORT = 2000
EFFORT_PER_EVENT = 0.03
NOTABLE_DELAY = 5  # The user is warned if a review was put off for this many recorded seconds.


def time_of(event: wire.Event) -> float:
    """Returns the time in an event's payload, or 0 if it has none."""
    payload = event.Payload
    if written := payload.allocation or payload.evaluation or payload.deployment:
        return written.ModifyTime * wire.NANO
    if payload.job:
        return payload.job.SubmitTime * wire.NANO
    if event.Type != "AllocationUpdated":
        with suppress(*parsing.MALFORMED):
            return parsing.decode_node(payload.node).StatusUpdatedAt
    return 0


class Replay:
    def __init__(self) -> None:
        # The capture may have begun long after the nodes and allocations did.
        self.region = RegionState(complete_view=False)
        self.events = 0
        self.deferred_since = math.inf
        self.longest_delay = 0.0  # No review was put off for more recorded seconds than this.

    @property
    def now(self) -> float:
        return self.region.now

    @property
    def skipped(self) -> int:
        return self.region.skipped

    @property
    def caveat(self) -> str:
        if self.longest_delay < NOTABLE_DELAY:
            return ""
        return f"So much work waited that a change of reason may be dated up to {duration(self.longest_delay)} late."

    @property
    def may_review(self) -> bool:
        return self.region.cluster.effort < FREE_EFFORT + EFFORT_PER_EVENT * self.events

    def flush_facts(self) -> list[Fact]:
        cluster = self.region.cluster
        if self.may_review:
            # Once the budget runs low, it is spent on finding reasons rather than on refreshing figures.
            cluster.rewordings = REWORDINGS if cluster.effort < FREE_EFFORT / 2 else 2
            self.deferred_since = math.inf
            return self.region.flush_facts()
        if cluster.next_review <= self.now:
            self.deferred_since = min(self.deferred_since, self.now)
            self.longest_delay = max(self.longest_delay, self.now - self.deferred_since)
        return self.region.flush_facts(review=False)

    def read(self, lines: Iterable[bytes]) -> Iterator[list[Fact]]:
        region = self.region
        for line in lines:
            events, malformed = parsing.parse_line(line.removeprefix(codecs.BOM_UTF8))
            region.skipped += malformed
            if events:
                self.events += len(events)
                # The clock advances through gaps as a live one would, or a change would date from the next event.
                while region.now < (due := region.next_check(review=self.may_review)) < math.inf:
                    if due >= max(map(time_of, events)):
                        break
                    region.now = due
                    yield self.flush_facts()
                region.apply(events)
                yield self.flush_facts()
            elif not self.events and region.skipped > MAX_LEADING_BAD_LINES:
                break
        if not self.events:
            raise SourceError(NOT_A_STREAM if region.skipped else "It holds no events.")
        yield [*region.flush_facts(final=True), region.census()]

"""Reads a saved event stream."""

import codecs
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dashboard.facts import Fact
from dashboard.sources.base import SourceError
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.cluster import REWORDINGS
from dashboard.sources.nomad.region import RegionState
from dashboard.wording import duration

NOT_A_STREAM = 'This is not a Nomad event stream, whose lines look like {"Events":[...],"Index":1}.'
PATIENCE = 20  # Bad lines to pass over before the first good one: a capture can begin in mid-line, or with headers.
# Reviews cost needs times recorded seconds. They get this much effort, so that an import's time follows its length.
FREE_EFFORT = 2000
EFFORT_PER_EVENT = 0.03
NOTABLE_DELAY = 5


def time_of(event: wire.Event) -> float:
    """0 if it does not say."""
    payload = event.Payload
    if written := payload.allocation or payload.evaluation or payload.deployment:
        return written.ModifyTime * wire.NANO
    if payload.job:
        return payload.job.SubmitTime * wire.NANO
    if event.Type != "AllocationUpdated":
        with suppress(*wire.MALFORMED):
            return wire.decode_node(payload.node).StatusUpdatedAt
    return 0


class Replay:
    def __init__(self) -> None:
        # The capture may have begun long after the nodes and allocations did.
        self.region = RegionState(whole=False)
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
            # Once effort is short, it goes on reasons rather than on figures.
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
            events, malformed = wire.parse_line(line.removeprefix(codecs.BOM_UTF8))
            region.skipped += malformed
            if events:
                self.events += len(events)
                # A follower's clock ticks through a lull. Without that, a change would date from the next event.
                while region.now < (due := region.next_look(review=self.may_review)) < math.inf:
                    if due >= max(map(time_of, events)):
                        break
                    region.now = due
                    yield self.flush_facts()
                region.apply(events)
                yield self.flush_facts()
            elif not self.events and region.skipped > PATIENCE:
                break
        if not self.events:
            raise SourceError(NOT_A_STREAM if region.skipped else "It holds no events.")
        yield [*region.flush_facts(final=True), region.census()]

"""Reads a saved event stream."""

import codecs
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dashboard.facts import Fact
from dashboard.sources.base import SourceError
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.cluster import REWORDINGS
from dashboard.sources.nomad.picture import Picture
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
        self.picture = Picture(whole=False)
        self.events = 0
        self.deferred_since = math.inf
        self.longest_delay = 0.0  # No review was put off for more recorded seconds than this.

    @property
    def now(self) -> float:
        return self.picture.now

    @property
    def skipped(self) -> int:
        return self.picture.skipped

    @property
    def caveat(self) -> str:
        if self.longest_delay < NOTABLE_DELAY:
            return ""
        return f"So much work waited that a change of reason may be dated up to {duration(self.longest_delay)} late."

    @property
    def may_review(self) -> bool:
        return self.picture.cluster.effort < FREE_EFFORT + EFFORT_PER_EVENT * self.events

    def settle(self) -> list[Fact]:
        cluster = self.picture.cluster
        if self.may_review:
            # Once effort is short, it goes on reasons rather than on figures.
            cluster.rewordings = REWORDINGS if cluster.effort < FREE_EFFORT / 2 else 2
            self.deferred_since = math.inf
            return self.picture.settle()
        if cluster.next_review <= self.now:
            self.deferred_since = min(self.deferred_since, self.now)
            self.longest_delay = max(self.longest_delay, self.now - self.deferred_since)
        return self.picture.settle(review=False)

    def read(self, lines: Iterable[bytes]) -> Iterator[list[Fact]]:
        picture = self.picture
        for line in lines:
            events, malformed = wire.parse_line(line.removeprefix(codecs.BOM_UTF8))
            picture.skipped += malformed
            if events:
                self.events += len(events)
                # A follower's clock ticks through a lull. Without that, a change would date from the next event.
                while picture.now < (due := picture.next_look(review=self.may_review)) < math.inf:
                    if due >= max(map(time_of, events)):
                        break
                    picture.now = due
                    yield self.settle()
                picture.apply(events)
                yield self.settle()
            elif not self.events and picture.skipped > PATIENCE:
                break
        if not self.events:
            raise SourceError(NOT_A_STREAM if picture.skipped else "It holds no events.")
        yield [*picture.settle(final=True), picture.census()]

"""Reads a saved event stream."""

import codecs
from collections.abc import Iterable, Iterator

from dashboard.facts import Fact
from dashboard.sources.base import SourceError
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.picture import Picture

NOT_A_STREAM = 'This is not a Nomad event stream, whose lines look like {"Events":[...],"Index":1}.'
PATIENCE = 20  # Bad lines to pass over before the first good one: a capture can begin in mid-line, or with headers.


class Replay:
    def __init__(self) -> None:
        # The capture may have begun long after the nodes and allocations did.
        self.picture = Picture(whole=False)
        self.events = 0

    @property
    def now(self) -> float:
        return self.picture.now

    @property
    def skipped(self) -> int:
        return self.picture.skipped

    def read(self, lines: Iterable[bytes]) -> Iterator[list[Fact]]:
        picture = self.picture
        for line in lines:
            events, malformed = wire.parse_line(line.removeprefix(codecs.BOM_UTF8))
            picture.skipped += malformed
            if events:
                self.events += len(events)
                picture.apply(events)
                yield picture.settle()
            elif not self.events and picture.skipped > PATIENCE:
                break
        if not self.events:
            raise SourceError(NOT_A_STREAM if picture.skipped else "It holds no events.")
        yield [*picture.settle(final=True), picture.census()]

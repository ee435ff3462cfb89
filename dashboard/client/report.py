"""Tells whywait of one run. What cannot be delivered now is sent again with the next event."""

import time
from collections.abc import Mapping

from dashboard.client.gate import ServerConnection


class Report:
    def __init__(self, link: ServerConnection, about: Mapping[str, object], node: Mapping[str, object]) -> None:
        self.link, self.about = link, about
        self.node = {field: value for field, value in node.items() if value is not None}
        self.unsent: list[dict[str, object]] = []
        self.begun = False  # whywait knows of the run, and would show it as running for ever if it heard no end.

    def note(self, kind: str, time: float, **fields: object) -> None:
        self.unsent.append({"type": kind, "time": time, **self.about, **fields})

    def send(self) -> None:
        events = self.unsent[:]
        self.link.post("events/", [{"type": "node.seen", "time": time.time(), **self.node}, *events])
        del self.unsent[: len(events)]
        self.begun = True

"""Reports one run's events to whywait. What cannot be delivered now is sent again with the next event."""

import time
from collections.abc import Mapping

from dashboard.client.gate import ServerConnection


class Report:
    def __init__(
        self, connection: ServerConnection, common_fields: Mapping[str, object], node: Mapping[str, object]
    ) -> None:
        self.connection, self.common_fields = connection, common_fields
        self.node = {field: value for field, value in node.items() if value is not None}
        self.unsent: list[dict[str, object]] = []
        self.begun = False  # Once whywait knows of the run, it shows it as running until an end is reported.

    def add(self, kind: str, time: float, **fields: object) -> None:
        self.unsent.append({"type": kind, "time": time, **self.common_fields, **fields})

    def send(self) -> None:
        events = self.unsent[:]
        self.connection.post("events/", [{"type": "node.seen", "time": time.time(), **self.node}, *events])
        del self.unsent[: len(events)]
        self.begun = True

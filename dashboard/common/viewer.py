"""Describes whoever is reading. Every query function takes a `Viewer`, and returns only what that viewer may see."""

from dataclasses import dataclass, field
from typing import TypeVar

from django.db import models

M = TypeVar("M", bound=models.Model)


class TokenScope(models.TextChoices):
    READ = "read", "read: everything but logs"
    LOGS = "logs", "logs: the kept log tails, together with read"
    INGEST = "ingest", "ingest: push events to its source"
    GATE = "gate", "gate: take and free slots"
    ADMIN = "admin", "admin: all but ingest, and change settings"


@dataclass(frozen=True)
class Viewer:
    """A viewer is a token, a person or a public visitor.

    Equal viewers see the same things, so they share the renderings of a live page. A new restriction on what may be
    seen belongs in a field here, and in `visible`.
    """

    scopes: frozenset[str] = frozenset()
    source_id: int | None = None  # If this is set, the viewer sees only that source.
    name: str = field(default="", compare=False)  # This is recorded as the author of a change.

    @property
    def operator(self) -> bool:
        return TokenScope.ADMIN in self.scopes

    @property
    def logs(self) -> bool:
        return TokenScope.LOGS in self.scopes

    def sees_source(self, source_id: int) -> bool:
        return self.source_id in (None, source_id)

    def visible(self, rows: models.QuerySet[M], source_field: str = "source") -> models.QuerySet[M]:
        """Narrows the rows to those that this viewer may see."""
        return rows if self.source_id is None else rows.filter(**{source_field: self.source_id})


READER = Viewer(frozenset({TokenScope.READ}))  # Public visitors, and people with no other right, read as this.

"""Describes whoever is reading. Every query function takes a `Viewer`, and returns only what that viewer may see."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from django.db import models
from django.db.models import Q

from dashboard.common import patterns

M = TypeVar("M", bound=models.Model)


class TokenScope(models.TextChoices):
    READ = "read", "read: everything but logs"
    LOGS = "logs", "logs: the kept log tails, together with read"
    INGEST = "ingest", "ingest: push events to its source"
    GATE = "gate", "gate: take and free slots"
    ADMIN = "admin", "admin: all but ingest, and change settings"


class NamespaceGrant(NamedTuple):
    namespace: str  # This is a name or a pattern.
    source_id: int | None = None  # If this is None, the grant holds in every source.
    logs: bool = False


@dataclass(frozen=True)
class Viewer:
    """A viewer is a token, a person or a public visitor.

    Equal viewers see the same things, so they share the renderings of a live page. A new restriction on what may be
    seen belongs in a field here, and in `visible`.
    """

    scopes: frozenset[str] = frozenset()
    source_id: int | None = None  # If this is set, the viewer sees only that source.
    name: str = field(default="", compare=False)  # This is recorded as the author of a change.
    grants: frozenset[NamespaceGrant] | None = None  # Unless this is None, the viewer sees only these namespaces.
    team_member: bool = False  # A team member, unlike a team's token, may pin its failures and silence its alerts.

    @property
    def operator(self) -> bool:
        return TokenScope.ADMIN in self.scopes

    @property
    def restricted(self) -> bool:
        return self.grants is not None

    @property
    def manages_work(self) -> bool:
        """Says whether the viewer may pin the failures and silence the alerts that it sees."""
        return self.operator or self.team_member

    @property
    def logs(self) -> bool:
        """Says whether the viewer may read the logs of everything that it sees. `for_logs` is more exact."""
        return TokenScope.LOGS in self.scopes and all(grant.logs for grant in self.grants or ())

    def for_logs(self) -> "Viewer":
        """Returns a viewer that sees only the work whose logs this one may read."""
        if self.logs:
            return self
        grants = (self.grants or ()) if TokenScope.LOGS in self.scopes else ()
        return replace(self, grants=frozenset(grant for grant in grants if grant.logs))

    def sees_source(self, source_id: int) -> bool:
        """Says whether the viewer sees the source and its nodes. It may still see none of the work there."""
        return self.source_id in (None, source_id)

    def sees(self, source_id: int, namespace: str) -> bool:
        """Says whether the viewer sees the work in that namespace."""
        return self.sees_source(source_id) and (
            self.grants is None
            or any(g.source_id in (None, source_id) and patterns.matches(g.namespace, namespace) for g in self.grants)
        )

    def visible(self, rows: models.QuerySet[M], source_field: str = "source") -> models.QuerySet[M]:
        """Narrows rows about work to those that this viewer may see.

        The model's `namespace` decides, or else that of its `work`. A model with neither may sum the work of several
        teams, so a restricted viewer gets none of its rows.
        """
        rows = self.shared(rows, source_field)
        if self.grants is None:
            return rows
        fields = {model_field.name for model_field in rows.model._meta.fields}
        if not fields & {"namespace", "work"}:
            return rows.none()
        return rows.filter(self.granted("namespace" if "namespace" in fields else "work__namespace", source_field))

    def shared(self, rows: models.QuerySet[M], source_field: str = "source") -> models.QuerySet[M]:
        """Narrows rows that belong to no team, such as nodes, to the sources that this viewer may see."""
        return rows if self.source_id is None else rows.filter(**{source_field: self.source_id})

    def granted(self, namespace_field: str = "namespace", source_field: str = "source") -> Q:
        """Selects the rows that the viewer's grants cover."""
        if self.grants is None:
            return Q()
        by_source: dict[int | None, set[str]] = defaultdict(set)
        for grant in self.grants:
            by_source[grant.source_id].add(grant.namespace)
        selected = Q(pk__in=[])
        for source_id, names in by_source.items():
            condition = Q((f"{namespace_field}__in", sorted(name for name in names if "*" not in name)))
            for pattern in sorted(name for name in names if "*" in name):
                condition |= patterns.matching(namespace_field, pattern)
            selected |= condition if source_id is None else condition & Q((source_field, source_id))
        return selected


READER = Viewer(frozenset({TokenScope.READ}))  # Public visitors, and people with no other right, read as this.

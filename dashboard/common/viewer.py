"""Describes whoever is reading. Every query function takes a `Viewer`, and returns only what that viewer may see."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from django.apps import apps
from django.db import models
from django.db.models import Q

from dashboard.common import patterns
from dashboard.sources.kinds import KINDS

M = TypeVar("M", bound=models.Model)
TEAM_POOL = r"^[^+]*:"  # A colon after a plus sign belongs to a tag, as in `linux+zone:a`.


class TokenScope(models.TextChoices):
    READ = "read", "read: everything but logs"
    LOGS = "logs", "logs: the kept log tails, together with read"
    INGEST = "ingest", "ingest: push events to its source"
    GATE = "gate", "gate: take and free slots"
    ADMIN = "admin", "admin: all but ingest, and change settings"


def namespace_column(model: type[models.Model]) -> str:
    """Returns the path to the namespace of the model's rows, or an empty string if they have none."""
    names = {model_field.name for model_field in model._meta.fields}
    return "namespace" if "namespace" in names else "work__namespace" if "work" in names else ""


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
    source_kind: str = field(default="", compare=False)  # It is that of `source_id`, and saves the gate a query.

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

    @property
    def granted_sources(self) -> set[int] | None:
        """Returns the ids of the sources in which the viewer has a grant, or None if that is all of them."""
        if self.grants is None or any(grant.source_id is None for grant in self.grants):
            return None
        return {grant.source_id for grant in self.grants if grant.source_id is not None}

    @property
    def namespaces(self) -> list[str]:
        return sorted({grant.namespace for grant in self.grants or ()})

    @property
    def some_logs(self) -> bool:
        return TokenScope.LOGS in self.scopes

    def for_logs(self) -> "Viewer":
        """Returns a viewer that sees only the work whose logs this one may read."""
        if self.logs:
            return self
        grants = (self.grants or ()) if TokenScope.LOGS in self.scopes else ()
        return replace(self, grants=frozenset(grant for grant in grants if grant.logs))

    def sees_source(self, source_id: int | None) -> bool:
        """Says whether the viewer sees the source and its nodes. It may still see none of the work there."""
        granted = self.granted_sources
        return self.source_id in (None, source_id) and (granted is None or source_id in granted)

    def sees(self, source_id: int | None, namespace: str) -> bool:
        """Says whether the viewer sees the work in that namespace. A source of None stands for every source."""
        return self.sees_source(source_id) and (
            self.grants is None
            or any(g.source_id in (None, source_id) and patterns.matches(g.namespace, namespace) for g in self.grants)
        )

    def visible(self, rows: models.QuerySet[M], source_field: str = "source") -> models.QuerySet[M]:
        """Narrows rows about work to those that this viewer may see.

        The model's `namespace` decides, or else that of its `work`. A model with neither may sum the work of several
        teams, so a restricted viewer gets none of its rows.
        """
        rows = self._in_bound_source(rows, source_field)
        if self.grants is None:
            return rows
        column = namespace_column(rows.model)
        return rows.filter(self.granted(column, source_field)) if column else rows.none()

    def shared(self, rows: models.QuerySet[M], source_field: str = "source") -> models.QuerySet[M]:
        """Narrows rows that belong to no team, such as nodes, to the sources and pools that this viewer may see."""
        rows, granted = self._in_open_pools(self._in_bound_source(rows, source_field)), self.granted_sources
        return rows if granted is None else rows.filter(**{f"{source_field}__in": granted})

    def applicable(self, settings: models.QuerySet[M]) -> models.QuerySet[M]:
        """Narrows settings, such as rules, to those that may cover the viewer's work and name nobody else's.

        In a setting, an empty source, namespace or job stands for any, and a lone `*` names nobody.
        """
        settings = self._in_open_pools(self._in_bound_source(settings, "source"))
        if self.grants is None:
            return settings
        granted = self.granted_sources
        in_sources = Q() if granted is None else Q(source__in=granted) | Q(source=None) if granted else Q(pk__in=[])
        if not namespace_column(settings.model):
            return settings.filter(in_sources)
        anywhere = replace(self, grants=frozenset(grant._replace(source_id=None) for grant in self.grants))
        own = self.granted() | Q(anywhere.granted(), source=None)
        return settings.filter(in_sources, own | Q(namespace__in=("", "*"), job__in=("", "*")))

    def _in_bound_source(self, rows: models.QuerySet[M], source_field: str) -> models.QuerySet[M]:
        return rows if self.source_id is None else rows.filter(**{source_field: self.source_id})

    def _in_open_pools(self, rows: models.QuerySet[M]) -> models.QuerySet[M]:
        """Leaves out the rows whose pool, or whose node's, is another team's own. See `Kind.team_pools`."""
        fields: dict[str, Any] = {model_field.name: model_field for model_field in rows.model._meta.fields}
        if self.grants is None or "source" not in fields:
            return rows
        sources = fields["source"].related_model.objects
        such_sources = sources.filter(kind__in=[kind.name for kind in KINDS.values() if kind.team_pools])
        own = replace(self, grants=frozenset(g._replace(namespace=f"{g.namespace}:*") for g in self.grants))
        closed = (Q(source__in=such_sources) | Q(source=None)) & Q(pool__regex=TEAM_POOL) & ~own.granted("pool")
        rows = rows.exclude(closed) if "pool" in fields else rows
        if "node" not in fields:
            return rows
        nodes = apps.get_model("ledger", "NodeRecord").objects.filter(closed, source__in=such_sources)
        if fields["node"].is_relation:
            return rows.exclude(node__in=nodes)
        return rows.exclude(Q(source__in=such_sources) | Q(source=None), node__in=nodes.values("name"))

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


def reader_of(namespace: str) -> Viewer:
    """Returns a viewer that sees one namespace, for text that is written for whoever may see that."""
    return replace(READER, grants=frozenset({NamespaceGrant(namespace)}))

"""Works out what a team's own webhook may hear, and words alerts for it."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace

from dashboard.access.models import GROUP_PLACEHOLDER, Grant
from dashboard.alerts import team_parts
from dashboard.alerts.models import Alert, AlertDetails, AlertPart, Announcement, RuleKind, Webhook
from dashboard.common.viewer import READER, NamespaceGrant, Viewer

NO_LONGER_SEEN = AlertDetails("An alert that this webhook's team may no longer see", "", "", "/alerts/", 0, 0)


def viewers_of(webhooks: Iterable[Webhook]) -> dict[int, Viewer]:
    """Returns what each webhook may hear, by its id. A team's hears what that team's tokens see."""
    teams = {webhook.pk: webhook.team_id for webhook in webhooks}
    grants: dict[int, set[NamespaceGrant]] = {team: set() for team in teams.values() if team}
    for team, namespace, source in Grant.objects.filter(team__in=grants).values_list("team", "namespace", "source"):
        if GROUP_PLACEHOLDER not in namespace:
            grants[team].add(NamespaceGrant(namespace, source))
    return {pk: replace(READER, grants=frozenset(grants[team])) if team else READER for pk, team in teams.items()}


def may_hear(viewer: Viewer, covers: Sequence[tuple[int | None, str | None]] | None) -> bool:
    """Says whether a message with these `Delivery.covers` may go to the viewer now."""
    if covers is None:
        return not viewer.restricted
    return all(viewer.sees_source(source) if name is None else viewer.sees(source, name) for source, name in covers)


def own_parts(viewer: Viewer, alert: Alert, parts: Iterable[AlertPart]) -> list[AlertPart]:
    own = (part for part in parts if viewer.sees(alert.source_id, part.namespace))
    return sorted(own, key=lambda part: (part.silenced, part.since))


def concerns(viewer: Viewer, alert: Alert, own: Sequence[AlertPart]) -> bool:
    about_its_source = alert.kind == RuleKind.SOURCE_STALE and viewer.sees_source(alert.source_id)
    return not viewer.restricted or bool(own) or about_its_source


def worded_for(viewer: Viewer, alert: Alert, own: Sequence[AlertPart]) -> Alert:
    """Returns a copy of the alert for a message. For a team it tells only of these parts."""
    heard = copy(alert)
    if viewer.restricted:
        if not concerns(viewer, alert, own):
            return without_details(alert)
        team_parts.reword(heard, own)
        heard.covers = [(alert.source_id, part.namespace) for part in own] or [(alert.source_id, None)]
    return heard


def heard_by(alert: Alert, webhook: Webhook) -> tuple[Alert, list[AlertPart]]:
    """Returns a stored alert and its parts, as the webhook may hear them."""
    viewer = viewers_of([webhook])[webhook.pk]
    own = own_parts(viewer, alert, alert.parts.all())
    return worded_for(viewer, alert, own), own


def as_last_told(viewer: Viewer, alert: Alert, told: Announcement | None) -> Alert:
    """Returns a copy of the alert for its resolved message. For a team it repeats what that team last heard."""
    heard = copy(alert)
    if viewer.restricted:
        if told is None or not may_hear(viewer, told.covers):
            return without_details(alert)
        heard.details_json, heard.since, heard.covers = told.details_json, told.since, told.covers
    return heard


def without_details(alert: Alert) -> Alert:
    blank = copy(alert)
    blank.reason = blank.pool = blank.node = blank.namespace = blank.job = ""
    blank.details, blank.since, blank.covers = NO_LONGER_SEEN, alert.fired_at or alert.since, []
    return blank

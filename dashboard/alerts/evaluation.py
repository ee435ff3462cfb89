"""Takes each alert from pending to firing to resolved.

A rule is evaluated with no transaction open. What changed is then written, with its messages, in one transaction,
and only if nobody has edited or written that rule meanwhile. So any number of workers may evaluate at once.
"""

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import msgspec
from django.db import IntegrityError, InterfaceError, OperationalError
from django.db.models import Q
from django.utils import timezone

from dashboard.alerts import audience, groups, team_parts
from dashboard.alerts.audience import Audience, Notice
from dashboard.alerts.conditions import CONDITIONS
from dashboard.alerts.models import Alert, AlertPart, AlertRule, Resolution, RuleKind, Silence, Webhook
from dashboard.alerts.models.alerts import LABELS
from dashboard.alerts.rule_scope import RuleMatch, RuleScope
from dashboard.common import live
from dashboard.ledger.group_tallies import hashed
from dashboard.ledger.models import Source, Tally
from dashboard.ledger.transactions import write_transaction
from dashboard.limits.models import Limit, Mode
from dashboard.wording import clipped

log = logging.getLogger(__name__)
HEARTBEAT = 60  # A rule's row is updated at least this often, so that the page can tell if no worker runs.
# A firing alert's text is refreshed after this many seconds, and later for a large group, which takes long to count.
REDESCRIBE_AFTER, LARGE_GROUP, REDESCRIBE_LARGE_AFTER = 10, 1000, 60
REDESCRIBE_ONE_GROUP_EVERY = 2  # A rule with many groups refreshes each less often, so that its cost stays the same.


class AlertChange(NamedTuple):
    alert: Alert
    notices: Sequence[Notice] = ()
    parts: Sequence[AlertPart] | None = None  # Unless this is None, it replaces the alert's stored parts.


def evaluate(now: float | None = None, only: Collection[int] | None = None) -> None:
    """Checks every rule, or those with the given ids."""
    now = time.time() if now is None else now
    # The rules are read first, so that `commit` notices any write that comes after one of these reads.
    rules = [rule for rule in AlertRule.objects.filter(enabled=True) if only is None or rule.pk in only]
    alerts = list(Alert.objects.filter(resolved_at=None))
    sources = list(Source.objects.filter(frozen_at=None, deleting=False))
    tallies = list(Tally.objects.filter(source__frozen_at=None)) if sources else []
    silences = list(Silence.objects.filter(expires_at__gt=timezone.now())) if sources else []
    for rule in rules:
        changes: list[AlertChange] = []
        ours = [alert for alert in alerts if alert.rule_id == rule.pk]
        told = Audience(rule)
        try:
            for source in sources:
                known = {alert.key: alert for alert in ours if alert.source_id == source.pk}
                changes += changes_in(RuleScope(rule, source, now, tallies, silences, frozenset(known)), known, told)
            commit(rule, changes)
        except IntegrityError:
            log.debug("A source or webhook of %s was deleted meanwhile. The next pass does without it.", rule)
        except (OperationalError, InterfaceError):
            raise
        except Exception:
            log.exception("The alert rule %r could not be checked. The others still are.", rule.name)
    if alerts:
        resolve_orphans(now)


def changes_in(scope: RuleScope, known: dict[str, Alert], told: Audience) -> Iterator[AlertChange]:
    """Compares what one rule matches in one source with its open alerts, which `known` holds by key."""
    rule, source = scope.rule, scope.source
    watched = rule.source_id in (None, source.pk)
    if watched and source.stale and rule.kind != RuleKind.SOURCE_STALE:
        # Stale data cannot show whether a condition holds, so firing alerts stay and pending ones start again.
        yield from (AlertChange(end(alert, scope.now)) for alert in known.values() if alert.fired_at is None)
        yield from apply_silences(scope, [alert for alert in known.values() if alert.fired_at is not None], told)
        return
    found = matches_in(scope) if watched else {}
    if not (found or known):
        return
    settings = settings_digest(scope)
    gone = [alert for key, alert in known.items() if key not in found]
    for alert in gone:
        moved = is_rest(alert) and bool(found.keys() - known.keys())
        yield AlertChange(end(alert, scope.now, resolution_of(scope, alert, settings, moved)))
    # Time spent pending carries over when work moves to another of the rule's alerts. Otherwise, work whose reason
    # keeps changing would never reach `hold_for`.
    origins = [a for a in known.values() if a.kind == rule.kind and (is_rest(a) or (a in gone and a.fired_at is None))]
    for key, match in found.items():
        alert = known.get(key) or Alert(
            rule=rule, source=source, key=key, since=match.since, seen_at=first_seen(scope, match, origins)
        )
        if change := advance(scope, alert, match, told, settings, found):
            yield change


def matches_in(scope: RuleScope) -> dict[str, RuleMatch]:
    return {f"{scope.rule.kind}/{match.key}": match for match in CONDITIONS[scope.rule.kind](scope)}


def is_rest(alert: Alert) -> bool:
    return alert.key == f"{alert.kind}/{groups.REST}"


def first_seen(scope: RuleScope, match: RuleMatch, origins: Sequence[Alert]) -> float:
    if match.moved_since is None:
        return scope.now
    group = match.labels.get("namespace", ""), match.labels.get("job", "")
    held = (alert.seen_at for alert in origins if is_rest(alert) or (alert.namespace, alert.job) == group)
    return max(min(held, default=scope.now), match.moved_since)


def settings_digest(scope: RuleScope) -> int:
    """Hashes every setting by which an operator could make the condition false while the trouble remains."""
    rule, source = scope.rule, scope.source
    if rule.kind == RuleKind.SOURCE_STALE:
        return hashed(source.enabled, source.stale_after)
    window = rule.window if rule.kind == RuleKind.FAILURES else None
    watched = Limit.objects.filter(source=source, mode=Mode.WATCH).order_by("pk")
    columns = ("kind", "per", "max", "pool", "node", "namespace", "job")
    limits = list(watched.values_list(*columns)) if rule.kind == RuleKind.NODE_STARTING else []
    return hashed(rule.threshold, rule.terms, rule.group_by, window, limits)


def silences_digest(scope: RuleScope, alert: Alert) -> int:
    return hashed(*sorted(map(repr, scope.silences(**alert.labels))))


def resolution_of(scope: RuleScope, alert: Alert, settings: int, moved: bool) -> Resolution:
    """Says why an alert, or a team's part in it, is over. It has cleared only if no setting has changed meanwhile."""
    rule = scope.rule
    if alert.kind != rule.kind or rule.source_id not in (None, scope.source.pk):
        return Resolution.RULE_REMOVED
    edited = alert.settings_digest not in (None, settings)
    if rule.kind == RuleKind.SOURCE_STALE:
        return Resolution.SOURCE_REMOVED if edited or scope.source.stale else Resolution.CLEARED
    if edited or alert.threshold != rule.threshold:
        return Resolution.RULE_REMOVED
    return Resolution.REGROUPED if moved else Resolution.CLEARED


def apply_silences(scope: RuleScope, firing: Sequence[Alert], told: Audience) -> Iterator[AlertChange]:
    """Silences begin and end for a stale source's alerts too, going by the work that was last known."""
    changed = [alert for alert in firing if alert.silences_digest != silences_digest(scope, alert)]
    found = matches_in(scope) if changed else {}
    for alert in changed:
        match = found.get(alert.key)
        alert.silenced = match.silenced if match else scope.covered(**alert.labels)
        alert.silences_digest = silences_digest(scope, alert)
        parts = team_parts.parts_of(scope, match) if match else None
        yield AlertChange(alert, told.mutes(alert, parts or (), scope.now), parts)


def advance(
    scope: RuleScope, alert: Alert, match: RuleMatch, told: Audience, settings: int, found: Mapping[str, RuleMatch]
) -> AlertChange | None:
    """Moves an alert whose condition is true towards firing. Returns None if there is nothing to write."""
    rule, now, before = scope.rule, scope.now, copy(alert)
    alert.rule_name, alert.kind, alert.threshold = rule.name, rule.kind, rule.threshold
    alert.source_name, alert.silenced = scope.source.name, match.silenced
    alert.reason, alert.pool, alert.node, alert.namespace, alert.job = (match.labels.get(name, "") for name in LABELS)
    alert.settings_digest, alert.silences_digest = settings, silences_digest(scope, alert)
    if alert.fired_at is None:
        true_since = max(alert.seen_at, alert.since + match.must_last) if match.must_last else alert.seen_at
        if now < true_since + rule.hold_for:
            return None if alert.pk else AlertChange(alert)
    elif not (is_outdated(before, alert, now, len(found)) or told.awaits_news(alert, now)):
        return None
    if (details := match.describe()) is None:
        return None
    parts = team_parts.parts_of(scope, match)
    if details.examples and not parts:
        return None  # Its work has gone since the description was read.
    if before.silenced and before.silences_digest is None:  # An earlier release silenced it.
        alert.told = dict.fromkeys(alert.told, audience.SILENCED_SINCE)
    alert.details = msgspec.structs.replace(details, title=details.title + group_in_words(alert))
    alert.fired_at, alert.described_at = alert.fired_at or now, now
    ending = partial(ending_for_team, scope, before, settings, found)
    silences_changed = before.fired_at is not None and before.silences_digest != alert.silences_digest
    return AlertChange(alert, list(told.notices(scope, alert, match, parts, ending, silences_changed)), parts)


def is_outdated(before: Alert, alert: Alert, now: float, alerts: int) -> bool:
    basis = attrgetter("silenced", "settings_digest", "silences_digest")
    kept_for = REDESCRIBE_LARGE_AFTER if alert.details.count > LARGE_GROUP else REDESCRIBE_AFTER
    if alert.namespace or alert.job:
        kept_for = max(kept_for, REDESCRIBE_ONE_GROUP_EVERY * alerts)
    return basis(before) != basis(alert) or now >= alert.described_at + kept_for


def group_in_words(alert: Alert) -> str:
    job = f" for job {clipped(alert.job, 80)}" if alert.job else ""
    namespace = f" in namespace {clipped(alert.namespace, 80)}" if alert.namespace else ""
    return f",{job}{namespace}" if job or namespace else ""


def ending_for_team(
    scope: RuleScope, alert: Alert, settings: int, found: Mapping[str, RuleMatch], namespaces: Sequence[str]
) -> Resolution:
    """Says why these namespaces have left an alert that goes on."""
    others = (match.work for match in found.values() if match.key != groups.REST and match.work is not None)
    moved = is_rest(alert) and any(rows.filter(namespace__in=namespaces).exists() for rows in others)
    return resolution_of(scope, alert, settings, moved)


def end(alert: Alert, now: float, resolution: Resolution = Resolution.CLEARED) -> Alert:
    alert.resolved_at, alert.resolution = now, resolution.value
    return alert


def commit(rule: AlertRule, changes: list[AlertChange]) -> None:
    """Writes the changes, unless the rule's row has been written since it was read."""
    now = timezone.now()
    if not changes and (now - rule.touched_at).total_seconds() < HEARTBEAT:
        return
    with write_transaction():
        if AlertRule.objects.filter(pk=rule.pk, touched_at=rule.touched_at).update(touched_at=now):
            for change in changes:
                write(change)


def write(change: AlertChange) -> None:
    alert, notices, parts = change
    live.publish("alerts")
    if alert.resolved_at is not None and alert.fired_at is None:
        alert.delete()
        return
    alert.save()
    if parts is not None:
        team_parts.store(alert, parts)
    if alert.resolved_at is not None:
        # Every webhook that was told of the alert is told that it resolved, even if it was silenced or detached since.
        audience.tell_resolved(alert, list(Webhook.objects.filter(pk__in=alert.told)))
    else:
        audience.carry_out(alert, notices)


def resolve_orphans(now: float) -> None:
    """Ends the alerts whose rule was turned off or deleted, or whose source is no longer watched."""
    ruleless = Q(rule=None) | Q(rule__enabled=False)
    orphans = Alert.objects.filter(ruleless | Q(source=None) | Q(source__frozen_at__isnull=False), resolved_at=None)
    if not orphans.exists():
        return
    with write_transaction():
        for alert in orphans.select_for_update(of=["self"]).order_by("pk"):
            # Deleting a source also deletes the rules that name it.
            rule_removed = alert.source_id is not None and not (alert.rule and alert.rule.enabled)
            write(AlertChange(end(alert, now, Resolution.RULE_REMOVED if rule_removed else Resolution.SOURCE_REMOVED)))

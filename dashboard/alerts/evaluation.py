"""Takes each alert from pending to firing to resolved.

A rule is evaluated with no transaction open. What changed is then written, with its messages, in one transaction,
and only if nobody has edited or written that rule meanwhile. So any number of workers may evaluate at once.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from django.db import IntegrityError, InterfaceError, OperationalError
from django.db.models import Q
from django.utils import timezone

from dashboard.alerts import outbox, team_parts
from dashboard.alerts.conditions import CONDITIONS
from dashboard.alerts.models import Alert, AlertPart, AlertRule, Resolution, RuleKind, Silence, Webhook
from dashboard.alerts.rule_scope import RuleMatch, RuleScope
from dashboard.common import live
from dashboard.ledger.models import Source, Tally
from dashboard.ledger.transactions import write_transaction

log = logging.getLogger(__name__)
HEARTBEAT = 60  # A rule's row is updated at least this often, so that the page can tell if no worker runs.
# A firing alert's text is refreshed after this many seconds, and later for a large group, which takes long to count.
REDESCRIBE_AFTER, LARGE_GROUP, REDESCRIBE_LARGE_AFTER = 10, 1000, 60


class AlertChange(NamedTuple):
    alert: Alert
    notify: Sequence[Webhook] = ()  # These webhooks are to be told that the alert fires.
    parts: Sequence[AlertPart] | None = None  # Unless this is None, it replaces the alert's stored parts.


def evaluate(now: float | None = None) -> None:
    now = time.time() if now is None else now
    # The rules are read first, so that `commit` notices any write that comes after one of these reads.
    rules = list(AlertRule.objects.filter(enabled=True))
    alerts = list(Alert.objects.filter(resolved_at=None))
    sources = list(Source.objects.filter(frozen_at=None, deleting=False))
    tallies = list(Tally.objects.filter(source__frozen_at=None)) if sources else []
    silences = list(Silence.objects.filter(expires_at__gt=timezone.now())) if sources else []
    for rule in rules:
        changes: list[AlertChange] = []
        ours = [alert for alert in alerts if alert.rule_id == rule.pk]
        try:
            for source in sources:
                known = {alert.key: alert for alert in ours if alert.source_id == source.pk}
                changes += changes_in(RuleScope(rule, source, now, tallies, silences, frozenset(known)), known)
            commit(rule, changes)
        except IntegrityError:
            log.debug("A source or webhook of %s was deleted meanwhile. The next pass does without it.", rule)
        except (OperationalError, InterfaceError):
            raise
        except Exception:
            log.exception("The alert rule %r could not be checked. The others still are.", rule.name)
    if alerts:
        resolve_orphans(now)


def changes_in(scope: RuleScope, known: dict[str, Alert]) -> Iterator[AlertChange]:
    """Compares what one rule matches in one source with its open alerts, which `known` holds by key."""
    rule, source = scope.rule, scope.source
    watched = rule.source_id in (None, source.pk)
    if watched and source.stale and rule.kind != RuleKind.SOURCE_STALE:
        # Stale data cannot show whether a condition holds, so firing alerts stay and pending ones start again.
        yield from (AlertChange(end(alert, scope.now)) for alert in known.values() if alert.fired_at is None)
        return
    found = {f"{rule.kind}/{match.key}": match for match in CONDITIONS[rule.kind](scope)} if watched else {}
    gone = [alert for key, alert in known.items() if key not in found]
    for alert in gone:
        checked = watched and alert.kind == rule.kind
        yield AlertChange(end(alert, scope.now, Resolution.CLEARED if checked else Resolution.RULE_REMOVED))
    # Time spent pending carries over when work moves to another group of the rule. Otherwise, work whose reason keeps
    # changing would never reach `hold_for`.
    held_since = min((a.seen_at for a in gone if a.fired_at is None and a.kind == rule.kind), default=scope.now)
    webhooks = list(rule.webhooks.filter(enabled=True)) if found else []
    for key, match in found.items():
        seen_at = scope.now if match.moved_since is None else max(held_since, match.moved_since)
        alert = known.get(key) or Alert(rule=rule, source=source, key=key, since=match.since, seen_at=seen_at)
        if change := advance(scope, alert, match, webhooks):
            yield change


def advance(scope: RuleScope, alert: Alert, match: RuleMatch, webhooks: list[Webhook]) -> AlertChange | None:
    """Moves an alert whose condition is true towards firing. Returns None if there is nothing to write."""
    rule, now = scope.rule, scope.now
    alert.rule_name, alert.kind, alert.threshold = rule.name, rule.kind, rule.threshold
    alert.source_name = scope.source.name
    alert.reason, alert.pool, alert.node = (match.labels.get(name, "") for name in ("reason", "pool", "node"))
    true_since = max(alert.seen_at, alert.since + match.must_last) if match.must_last else alert.seen_at
    if alert.fired_at is None and now < true_since + rule.hold_for:
        return None if alert.pk else AlertChange(alert)
    notify = [] if match.silenced else [webhook for webhook in webhooks if needs_message(scope, alert, webhook)]
    if alert.fired_at is not None and not notify and alert.silenced == match.silenced:
        kept_for = REDESCRIBE_LARGE_AFTER if alert.details.count > LARGE_GROUP else REDESCRIBE_AFTER
        if now < alert.described_at + kept_for:
            return None
    alert.fired_at, alert.silenced = alert.fired_at or now, match.silenced
    alert.details, alert.described_at = match.describe(), now
    return AlertChange(alert, notify, team_parts.parts_of(scope, match))


def needs_message(scope: RuleScope, alert: Alert, webhook: Webhook) -> bool:
    """Says whether the webhook should be told now that the alert fires.
    parts: Sequence[AlertPart] | None = None  # Unless this is None, it replaces the alert's stored parts.

    It is told once, again when a silence ends, and at each reminder, but not while an earlier message is undelivered.
    """
    told_at, every = alert.told.get(str(webhook.pk)), scope.rule.repeat_every
    if told_at is None:
        return True
    due = alert.silenced or (every is not None and scope.now >= told_at + every)
    return due and not outbox.pending().filter(alert=alert, webhook=webhook).exists()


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
    alert, notify, parts = change
    live.publish("alerts")
    if alert.resolved_at is not None and alert.fired_at is None:
        alert.delete()
        return
    repeats = {webhook.pk for webhook in notify if str(webhook.pk) in alert.told}
    alert.told |= {str(webhook.pk): alert.described_at for webhook in notify}
    alert.save()
    if parts is not None:
        team_parts.store(alert, parts)
    # Every webhook that was told of the alert is told that it resolved, even if it was silenced or detached since.
    for webhook in notify if alert.resolved_at is None else Webhook.objects.filter(pk__in=alert.told):
        outbox.post(alert, webhook, repeat=webhook.pk in repeats)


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

"""Does what the Silence and End buttons say, and brings the alerts up to date before the page is shown again."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from django.db.models import Q, QuerySet
from django.utils import timezone

from dashboard.alerts import evaluation, operator_actions
from dashboard.alerts.models import Alert, AlertRule, Silence
from dashboard.alerts.models.rules import TERMS
from dashboard.common import live
from dashboard.ledger.editing import configuration_lock

LONGEST_FILTER = 500  # This is the length of the columns.


def silence_alert(alert: Alert, parts: Sequence[Mapping[str, str]], seconds: int, author: str) -> None:
    """Silences these parts of the alert, each a namespace, a job or, if empty, the whole.

    A silence that is already in force is prolonged, so pressing twice makes only one.
    """
    # Without its rule or source the silence would match far more, and the alert is about to resolve anyway.
    if not (alert.rule_id and alert.source_id):
        return
    now = timezone.now()
    expires_at = now + timedelta(seconds=seconds)
    with configuration_lock():
        if not (rules := touch(AlertRule.objects.filter(pk=alert.rule_id))):
            return
        for part in parts:
            terms = {"rule_id": alert.rule_id, "source_id": alert.source_id, **terms_for({**alert.labels, **part})}
            same = Silence.objects.filter(expires_at__gt=now, **terms).order_by("-expires_at").first()
            silence = same or Silence(expires_at=now, **terms)
            if silence.expires_at < expires_at:
                silence.expires_at = expires_at
                operator_actions.save(silence, author)
    evaluation.evaluate(only=rules)


def terms_for(names: Mapping[str, str]) -> dict[str, str | bool]:
    """Returns filters that match these names. One that is too long to store is matched by its beginning."""
    too_long = {name: text[: LONGEST_FILTER - 1] + "*" for name, text in names.items() if len(text) > LONGEST_FILTER}
    exact = not too_long and any("*" in text for text in names.values())
    return {**dict.fromkeys(TERMS, ""), **names, **too_long, "exact": exact}


def end_silence(pk: int, author: str) -> None:
    now, author = timezone.now(), author[: operator_actions.LONGEST_AUTHOR]
    rule = Silence.objects.filter(pk=pk).values_list("rule", flat=True).first()
    firing = Alert.objects.filter(Q(rule=rule) if rule else Q(), resolved_at=None)
    with configuration_lock():
        Silence.objects.filter(pk=pk, expires_at__gt=now).update(expires_at=now, changed_by=author)
        rules = touch(AlertRule.objects.filter(pk__in=firing.values("rule")))
        live.publish("alerts")
    evaluation.evaluate(only=rules)


def touch(rules: QuerySet[AlertRule]) -> list[int]:
    """Voids any evaluation that has already read the silences, and returns the rules' ids."""
    ids = list(rules.values_list("pk", flat=True))
    AlertRule.objects.filter(pk__in=ids).update(touched_at=timezone.now())
    return ids

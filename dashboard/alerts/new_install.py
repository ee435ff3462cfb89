"""Sets up the alert rules of a new database. A migration could not tell that from an upgrade, whose rules must stay."""

from dashboard.alerts.models import AlertRule, RuleKind


def group_default_rules() -> None:
    """The rules about nodes and sources stay ungrouped, because their trouble is no one team's."""
    about_work = AlertRule.objects.filter(kind__in=[RuleKind.WAIT_AGE, RuleKind.QUEUE_DEPTH, RuleKind.FAILURES])
    about_work.update(group_by=["namespace"])
    about_work.filter(name="Needs a person").update(announce_every=900)

"""Short ways to set up rules and webhooks."""

import time

from dashboard.alerts import evaluation
from dashboard.alerts.models import AlertRule, Webhook


def webhook(url="https://hooks.example/a", name="ops", **more):
    made = Webhook(name=name, url=url, **more)
    made.new_secret()
    made.save()
    return made


def rule(kind, threshold, *webhooks, **more):
    made = AlertRule.objects.create(name=f"{kind} rule", kind=kind, threshold=threshold, **more)
    made.webhooks.set(webhooks)
    return made


def evaluate(later=0):
    evaluation.evaluate(time.time() + later)

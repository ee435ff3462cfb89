"""Short ways to set up rules and webhooks."""

import json
import time
from datetime import timedelta

from django.utils import timezone

from dashboard.alerts import evaluation
from dashboard.alerts.models import AlertRule, Delivery, Silence, Webhook
from tests.support.facts import key, queue


def webhook(url="https://hooks.example/a", name="ops", **more):
    made = Webhook(name=name, url=url, **more)
    made.new_secret()
    made.save()
    return made


def rule(kind, threshold, *webhooks, **more):
    made = AlertRule.objects.create(name=f"{kind} rule", kind=kind, threshold=threshold, **more)
    made.webhooks.set(webhooks)
    return made


def silence(**filters):
    return Silence.objects.create(expires_at=timezone.now() + timedelta(hours=1), **filters)


def stuck(namespace, count=1, at=0):
    return queue(at, count, "too_large", key(f"{namespace}-job", namespace=namespace))


def sent(**filters):
    return [json.loads(row.body)["data"] for row in Delivery.objects.filter(**filters).order_by("pk")]


def evaluate(later=0):
    evaluation.evaluate(time.time() + later)

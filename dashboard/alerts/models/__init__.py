from dashboard.alerts.models.alerts import Alert, AlertDetails, AlertExample, AlertPart, Announcement, Resolution
from dashboard.alerts.models.rules import AlertRule, Filters, RuleKind, Silence
from dashboard.alerts.models.webhooks import Delivery, Webhook

__all__ = [
    "Alert",
    "AlertDetails",
    "AlertExample",
    "AlertPart",
    "AlertRule",
    "Announcement",
    "Delivery",
    "Filters",
    "Resolution",
    "RuleKind",
    "Silence",
    "Webhook",
]

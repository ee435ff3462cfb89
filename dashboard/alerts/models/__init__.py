from dashboard.alerts.models.alerts import Alert, Details, Example, Resolution
from dashboard.alerts.models.rules import Filters, Kind, Rule, Silence
from dashboard.alerts.models.webhooks import Delivery, Webhook

__all__ = ["Alert", "Delivery", "Details", "Example", "Filters", "Kind", "Resolution", "Rule", "Silence", "Webhook"]

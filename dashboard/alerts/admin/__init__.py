from dashboard.alerts.admin import deliveries, rules, webhooks

__all__ = ["deliveries", "rules", "webhooks"]

from django.contrib import admin

from dashboard.boosts.models import Maximum


@admin.register(Maximum)
class MaximumAdmin(admin.ModelAdmin[Maximum]):
    list_display = ["source", "max_factor", "max_seconds"]
    fieldsets = [
        (
            None,
            {
                "fields": ["source", "max_factor", "max_seconds"],
                "description": "A Nomad task asks for more CPU while it starts with <code>whywait_boost_factor</code> "
                "and <code>whywait_boost_duration</code> in its <code>meta</code>. It gets it on nodes that run "
                "<code>whywait agent</code> and Nomad 1.7 or later, up to this maximum. "
                "Delete the maximum to end all boosts. Agents hear of a change within 30 seconds. "
                "Boosts do not apply to Kubernetes or Concourse.",
            },
        )
    ]

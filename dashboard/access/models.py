from django.db import models

from dashboard.ledger.models import Source


class Token(models.Model):
    name = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    scopes = models.JSONField(default=list)
    source = models.ForeignKey(
        Source, models.CASCADE, null=True, blank=True, help_text="It then reads and writes only this source."
    )
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    last_used_at = models.DateTimeField(null=True, editable=False)

    class Meta:
        permissions = [("read_logs", "Can read the kept logs of failures")]

    def __str__(self) -> str:
        return self.name

from django.core.validators import MaxValueValidator
from django.db import models

from dashboard.ledger import encryption
from dashboard.ledger.models import NodeRecord, Source
from dashboard.sources.base import Refused


class Steering(models.Model):
    """Holds one source's settings for marking busy nodes, and the state of its last pass."""

    source = models.OneToOneField(Source, models.CASCADE, related_name="+")
    enabled = models.BooleanField(default=True, help_text="Turn off to clear every mark and set no more.")
    sealed_token = models.TextField(blank=True)
    mark_after = models.PositiveIntegerField(
        default=30,
        validators=[MaxValueValidator(86400)],
        help_text="Seconds for which a node must have had a line at the gate before it is marked busy.",
    )
    clear_after = models.PositiveIntegerField(
        default=60,
        validators=[MaxValueValidator(86400)],
        help_text="Seconds for which its line must have been empty before the mark is cleared. "
        "Each change makes Nomad evaluate every job on the node, so keep this long enough not to flap.",
    )
    problem = models.TextField(blank=True)
    resume_at = models.FloatField(default=0)  # No pass begins before this time, as one is running or was refused.
    compared_at = models.FloatField(default=0)  # The marks were last compared with the nodes' own at this time.

    class Meta:
        verbose_name = verbose_name_plural = "steering"

    def __str__(self) -> str:
        return f"Steering of {self.source}"

    def keep_token(self, token: str) -> None:
        self.sealed_token = encryption.encrypt({"token": token, "address": self.source.address} if token else {})

    @property
    def token(self) -> str:
        """Returns the token, unless the source's address has changed. Whoever changed it must not be sent the token."""
        stored = encryption.decrypt(self.sealed_token)
        if stored and stored["address"] != self.source.address:
            raise Refused("The source's address has changed. Enter the steering token again.")
        return stored.get("token", "")


class Line(models.Model):
    """Tracks a node that has a line at the gate, or that may still carry the mark that it got for one."""

    node = models.OneToOneField(NodeRecord, models.CASCADE, related_name="+")
    since = models.FloatField(null=True)  # The line began at this time. It is null while there is no line.
    emptied_at = models.FloatField(null=True)
    busy = models.BooleanField(default=False)  # The node should carry the mark.
    told = models.BooleanField(default=True)  # The scheduler has accepted the value of `busy`.
    tried_at = models.FloatField(default=0)
    problem = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"Line of {self.node}"

from django.core.validators import MaxValueValidator
from django.db import models

from dashboard.ledger import encryption
from dashboard.ledger.models import NodeRecord, Source
from dashboard.sources.base import Refused


class Steering(models.Model):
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
    resume_at = models.FloatField(default=0)  # No pass begins before this: one is under way, or was refused.
    compared_at = models.FloatField(default=0)  # When the marks were last compared with those that nodes show.

    class Meta:
        verbose_name = verbose_name_plural = "steering"

    def __str__(self) -> str:
        return f"Steering of {self.source}"

    def keep_token(self, token: str) -> None:
        self.sealed_token = encryption.encrypt({"token": token, "address": self.source.address} if token else {})

    @property
    def token(self) -> str:
        """Only for the address that it was entered for: whoever changes the address must not be sent it."""
        stored = encryption.decrypt(self.sealed_token)
        if stored and stored["address"] != self.source.address:
            raise Refused("The source's address has changed. Enter the steering token again.")
        return stored.get("token", "")


class Line(models.Model):
    """A node that has a line at the gate, or may still carry the mark that it got for one."""

    node = models.OneToOneField(NodeRecord, models.CASCADE, related_name="+")
    since = models.FloatField(null=True)  # The start of the unbroken line; null while there is none.
    emptied_at = models.FloatField(null=True)
    busy = models.BooleanField(default=False)  # What the node should show.
    told = models.BooleanField(default=True)  # The scheduler has accepted that.
    tried_at = models.FloatField(default=0)
    problem = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"Line of {self.node}"

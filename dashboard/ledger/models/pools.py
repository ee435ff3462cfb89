"""Stores which pools have an autoscaler."""

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

from dashboard.ledger.models.sources import Source


class AutoscaledPool(models.Model):
    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    pool = models.CharField(max_length=200, help_text="The pool's name, as on the Nodes page.")
    node_within = models.PositiveIntegerField(
        "adds a node within",
        default=600,
        validators=[MinValueValidator(1), MaxValueValidator(86400)],
        help_text="Seconds. A wait that a new node would relieve clears for this long, and then needs a person.",
    )

    class Meta:
        ordering = ["source", "pool"]
        constraints = [models.UniqueConstraint(fields=["source", "pool"], name="autoscaled_pool")]

    def __str__(self) -> str:
        return self.pool

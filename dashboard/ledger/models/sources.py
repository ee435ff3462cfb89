"""Stores the schedulers that whywait reads, and works out whether each one's data is current."""

import time
from enum import StrEnum
from functools import cached_property, lru_cache
from urllib.parse import urlencode

from django.core.validators import MinValueValidator, RegexValidator
from django.db import models

from dashboard.explain.dialect import Dialect
from dashboard.facts import WorkKey
from dashboard.ledger import encryption
from dashboard.sources.base import GatePolicy, Kind, Refused, Settings
from dashboard.sources.kinds import KINDS, dialect_of
from dashboard.wording import duration

# A followed source is stale after this many seconds of silence, whatever its follower last reported.
LONGEST_SILENCE = 60
valid_name = RegexValidator(
    r"\A[A-Za-z0-9][\w.-]{0,63}\Z", "Use up to 64 letters, digits, dots, dashes or underscores."
)


@lru_cache(maxsize=256)
def link_query(sealed_options: str, names: tuple[str, ...]) -> str:
    """Returns the named options as a query string. It is cached because a list has a link in every row."""
    try:
        options = encryption.decrypt(sealed_options)
    except Refused:
        return ""
    return urlencode({name: options[name] for name in names if options.get(name)})


class SourceState(StrEnum):
    CONNECTING = "connecting"
    LIVE = "live"
    STALE = "stale"
    REFUSED = "refused"
    IMPORTED = "imported"


class Source(models.Model):
    name = models.CharField(max_length=64, unique=True, validators=[valid_name])
    kind = models.CharField(max_length=32)
    address = models.CharField(max_length=500, blank=True)
    sealed_options = models.TextField(blank=True)
    from_environment = models.BooleanField(default=False)
    enabled = models.BooleanField(default=True, help_text="Turn off to stop following it and keep what is stored.")
    keep_logs = models.BooleanField(
        default=True, help_text="Keep the end of each failure's log. Logs may hold secrets."
    )
    stale_after = models.PositiveIntegerField(
        null=True,
        blank=True,
        validators=[MinValueValidator(1)],
        help_text="Seconds without an event after which its data counts as stale. Leave empty for never.",
    )
    reported_state = models.CharField(max_length=16, default=SourceState.CONNECTING.value)
    reported_detail = models.TextField(blank=True)
    last_heard_at = models.FloatField(null=True)
    frozen_at = models.FloatField(null=True)  # An imported source's clock stands still at this time.
    # This is set while the source's rows are being deleted, a batch at a time.
    deleting = models.BooleanField(default=False, db_default=False)
    follower = models.CharField(max_length=64, blank=True)
    lease_until = models.FloatField(default=time.time)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def connector(self) -> Kind:
        """Returns the source's kind. A kind that is not registered can do nothing, but its data can still be read."""
        return KINDS.get(self.kind) or Kind(self.kind, self.kind)

    @property
    def dialect(self) -> Dialect:
        return dialect_of(self.connector)

    @property
    def gate(self) -> GatePolicy:
        return self.connector.gate

    @property
    def pushed(self) -> bool:
        return self.connector.pushed

    @property
    def settings(self) -> Settings:
        return Settings(self.address, encryption.decrypt(self.sealed_options), self.keep_logs)

    def link_to(self, work: WorkKey, reference: str) -> str:
        """Returns the URL of the scheduler's own page for a work, or "" if there is none."""
        link = self.connector.link(self.address, work, reference) if self.address else ""
        query = link and link_query(self.sealed_options, self.connector.link_options)
        return f"{link}?{query}" if query else link

    @property
    def followed(self) -> bool:
        return self.connector.follow is not None and self.frozen_at is None

    @property
    def now(self) -> float:
        return time.time() if self.frozen_at is None else self.frozen_at

    @cached_property
    def state_and_detail(self) -> tuple[SourceState, str]:
        if self.deleting:
            return SourceState.STALE, "It is being deleted."
        if self.kind not in KINDS:
            return SourceState.STALE, f"This installation has no connector for its kind, {self.kind}."
        if self.frozen_at is not None:
            return SourceState.IMPORTED, self.reported_detail
        now = time.time()
        silent_for = now - (self.last_heard_at or self.lease_until)
        silence = SourceState.STALE, f"Nothing has been heard for {duration(silent_for)}."
        if not self.followed:
            if self.stale_after and silent_for > self.stale_after:
                return silence
            return SourceState.LIVE, "" if self.last_heard_at else "No event has arrived yet."
        if not self.enabled:
            return SourceState.STALE, "It is turned off in the admin."
        # A new source has a few seconds for a process to begin following it.
        if now > self.lease_until + (5 if self.reported_state == SourceState.CONNECTING else 0):
            unset = " Its variables may no longer be set." if self.from_environment else ""
            return SourceState.STALE, f"No whywait process is following it.{unset}"
        if self.reported_state == SourceState.LIVE and silent_for > LONGEST_SILENCE:
            return silence
        return SourceState(self.reported_state), self.reported_detail

    @property
    def state(self) -> SourceState:
        return self.state_and_detail[0]

    @property
    def detail(self) -> str:
        return self.state_and_detail[1]

    @property
    def stale(self) -> bool:
        """Says whether the stored data may be out of date. If so, never show it as "nothing" or export it as zero."""
        return self.state not in (SourceState.LIVE, SourceState.IMPORTED)

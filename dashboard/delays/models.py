from django.db import models
from django.db.models import Q

from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WaitRecord, WorkRecord

MINUTE, HOUR, DAY = 60, 3600, 86400
PHASES = ("queued", "held", "starting", "total")
SAMPLE_DAYS = 30
SLOW = 600.0  # Seconds. Few starts take longer. A float, since SQLite matches a query to an index by its spelling.
CROWDS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)  # The largest of each class. One more class takes the rest.
# For the roll-ups of each span. The finer ones are kept a little longer than any chart reads them.
KEPT_FOR = {MINUTE: 8 * HOUR, HOUR: 2 * DAY, 6 * HOUR: 8 * DAY, DAY: 400 * DAY}


class Sample(models.Model):
    """How long one allocation took to run, in seconds."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    # Null from when the ledger drops the allocation until the sample has been taken out of its roll-ups.
    allocation = models.OneToOneField(AllocationRecord, models.SET_NULL, null=True)
    work = models.ForeignKey(WorkRecord, models.CASCADE, db_index=False)
    node = models.ForeignKey(NodeRecord, models.CASCADE, db_index=False)
    pool = models.TextField(blank=True)
    started_at = models.FloatField()
    queued = models.FloatField(null=True)
    held = models.FloatField()
    starting = models.FloatField()
    total = models.FloatField()
    # How many were starting on its node halfway through, itself included, rounded up to a class of `CROWDS`.
    crowd = models.IntegerField(default=0)
    block = models.BigIntegerField()  # The number of the `Block` that has a copy of it.

    class Meta:
        indexes = [
            models.Index(fields=["source", "started_at"], name="sample_time"),
            models.Index(fields=["work", "started_at"], name="sample_work"),
            models.Index(fields=["node", "started_at"], name="sample_node"),
            models.Index(fields=["node", "starting"], name="sample_slow", condition=Q(starting__gt=SLOW)),
            models.Index(fields=["source"], name="sample_orphan", condition=Q(allocation=None)),
        ]

    def __str__(self) -> str:
        return f"{self.total} s"


class Block(models.Model):
    """Some of the samples of the day from `start`."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    start = models.BigIntegerField()
    number = models.BigIntegerField()
    pool = models.TextField(blank=True)
    records = models.BinaryField()  # See `blocks.RECORD`.

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "start", "number", "pool"], name="block_key")]

    def __str__(self) -> str:
        return f"block {self.number} from {self.start}"


class Rollup(models.Model):
    """A histogram of the samples of `span` seconds."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    span = models.IntegerField()
    start = models.BigIntegerField()
    pool = models.TextField(blank=True)
    cells = models.BinaryField()  # See `rollups.CELL`.

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "span", "start", "pool"], name="rollup_key")]

    def __str__(self) -> str:
        return f"{self.span} s from {self.start}"


class Loss(models.Model):
    """A wait as it was last added to `Depth`, so that it can be taken out again when it changes."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    wait = models.OneToOneField(WaitRecord, models.SET_NULL, null=True)
    pool = models.TextField(blank=True)
    reason = models.CharField(max_length=32)
    namespace = models.TextField()
    job = models.TextField()
    since = models.FloatField()
    until = models.FloatField()
    lost = models.FloatField()  # Copies times seconds, up to `until`.
    copies = models.IntegerField()  # Those that went on waiting after `until`.

    class Meta:
        indexes = [
            models.Index(fields=["source"], name="loss_source"),
            models.Index(fields=["source"], name="loss_orphan", condition=Q(wait=None)),
        ]

    def __str__(self) -> str:
        return f"{self.lost} s"


class Depth(models.Model):
    """How the number of waiting copies changed in `span` seconds. A row whose span is 0 has the present number.

    Keeping changes rather than amounts means that a wait touches two rows however long it lasts, and none meanwhile.
    """

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    by_job = models.BooleanField()  # Otherwise it sums all jobs, and names none.
    span = models.IntegerField()
    start = models.BigIntegerField()
    digest = models.BigIntegerField()  # Of the four names: see `losses.digest_of`.
    pool = models.TextField(blank=True)
    reason = models.CharField(max_length=32)
    namespace = models.TextField(blank=True)
    job = models.TextField(blank=True)
    change = models.FloatField()
    moment = models.FloatField()  # Each change times its seconds after `start`.

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["source", "span", "by_job", "start", "digest"], name="depth_key")
        ]

    def __str__(self) -> str:
        return f"{self.change:+} {self.reason}"


class Ranking(models.Model):
    """The jobs that lost the most time in the `length` seconds before it was made."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    length = models.IntegerField()
    made_at = models.FloatField()
    jobs = models.JSONField()  # [[namespace, job], copy-seconds]

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "length"], name="ranking_key")]

    def __str__(self) -> str:
        return f"jobs over {self.length} s"


class DelayTotal(models.Model):
    """One bucket of a Prometheus histogram. It never falls, whatever becomes of the samples."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    pool = models.TextField(blank=True)
    phase = models.CharField(max_length=16)
    bucket = models.SmallIntegerField()
    count = models.BigIntegerField(default=0)
    seconds = models.FloatField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "pool", "phase", "bucket"], name="delaytotal_key")]

    def __str__(self) -> str:
        return f"{self.count} {self.phase}"


class FailureTotal(models.Model):
    """A source's failures up to the one with `last_id`, swept ones included."""

    source = models.OneToOneField(Source, models.CASCADE)
    count = models.BigIntegerField(default=0)
    last_id = models.BigIntegerField(default=0)

    def __str__(self) -> str:
        return str(self.count)

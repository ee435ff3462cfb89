"""Stores delay samples, their roll-ups, and the totals that Prometheus scrapes."""

from django.db import models
from django.db.models import Q

from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WaitRecord, WorkRecord

MINUTE, HOUR, DAY = 60, 3600, 86400
PHASES = ("queued", "held", "starting", "total")
SAMPLE_DAYS = 30
# Few starts take more seconds than this. It is a float, because SQLite matches a query to a partial index by its text.
SLOW = 600.0
# Numbers of concurrent starts are grouped in classes with these upper bounds. One more class takes the rest.
CROWD_CLASSES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)
# This maps each roll-up span to the seconds for which it is kept. The finer spans are kept a little longer than any
# chart reads them.
KEPT_FOR = {MINUTE: 8 * HOUR, HOUR: 2 * DAY, 6 * HOUR: 8 * DAY, DAY: 400 * DAY}


class Sample(models.Model):
    """Records how many seconds one allocation took to start running, by phase."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    # This is null from when the allocation is deleted until the sample has been subtracted from its roll-ups.
    allocation = models.OneToOneField(AllocationRecord, models.SET_NULL, null=True)
    work = models.ForeignKey(WorkRecord, models.CASCADE, db_index=False)
    node = models.ForeignKey(NodeRecord, models.CASCADE, db_index=False)
    namespace = models.TextField(default="")  # This is the work's, so that one index finds a team's samples.
    pool = models.TextField(blank=True)
    started_at = models.FloatField()
    queued = models.FloatField(null=True)
    held = models.FloatField()
    starting = models.FloatField()
    total = models.FloatField()
    # This many allocations, itself included, were starting on its node halfway through its start. The number is rounded
    # up to one of `CROWD_CLASSES`.
    crowd = models.IntegerField(default=0)
    block = models.BigIntegerField()  # This is the `number` of the `Block` that has a copy of the sample.

    class Meta:
        indexes = [
            models.Index(fields=["source", "started_at"], name="sample_time"),
            models.Index(fields=["work", "started_at"], name="sample_work"),
            models.Index(fields=["namespace", "started_at"], name="sample_namespace"),
            models.Index(fields=["node", "started_at"], name="sample_node"),
            models.Index(fields=["node", "starting"], name="sample_slow", condition=Q(starting__gt=SLOW)),
            models.Index(fields=["source"], name="sample_orphan", condition=Q(allocation=None)),
        ]

    def __str__(self) -> str:
        return f"{self.total} s"


class Block(models.Model):
    """Holds packed copies of some of the samples of the day that begins at `start`."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    start = models.BigIntegerField()
    number = models.BigIntegerField()
    pool = models.TextField(blank=True)
    records = models.BinaryField()  # `blocks.RECORD` gives the format.

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "start", "number", "pool"], name="block_key")]

    def __str__(self) -> str:
        return f"block {self.number} from {self.start}"


class Rollup(models.Model):
    """Holds a histogram of the samples in the `span` seconds from `start`."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    span = models.IntegerField()
    start = models.BigIntegerField()
    pool = models.TextField(blank=True)
    cells = models.BinaryField()  # `rollups.CELL` gives the format.

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "span", "start", "pool"], name="rollup_key")]

    def __str__(self) -> str:
        return f"{self.span} s from {self.start}"


class Loss(models.Model):
    """Records the time lost to a wait as last added to `Depth`, so that it can be subtracted if the wait changes."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    wait = models.OneToOneField(WaitRecord, models.SET_NULL, null=True)
    pool = models.TextField(blank=True)
    reason = models.CharField(max_length=32)
    namespace = models.TextField()
    job = models.TextField()
    since = models.FloatField()
    until = models.FloatField()
    lost = models.FloatField()  # This is copies times seconds, up to `until`.
    counts_json = models.TextField(null=True)  # noqa: DJ001 - This is a copy of the wait's.
    copies = models.IntegerField()  # This many copies went on waiting after `until`.

    class Meta:
        indexes = [
            models.Index(fields=["source"], name="loss_source"),
            models.Index(fields=["source"], name="loss_orphan", condition=Q(wait=None)),
        ]

    def __str__(self) -> str:
        return f"{self.lost} s"


class Depth(models.Model):
    """Records how the number of waiting copies changed in `span` seconds. A row with span 0 has the current number.

    Because changes are stored rather than amounts, a wait touches two rows however long it lasts, and none meanwhile.
    """

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    by_job = models.BooleanField()  # If this is false, the row sums all jobs of a source or of a namespace.
    span = models.IntegerField()
    start = models.BigIntegerField()
    digest = models.BigIntegerField()  # `losses.digest_of` hashes the four names below.
    pool = models.TextField(blank=True)
    reason = models.CharField(max_length=32)
    namespace = models.TextField(blank=True)
    job = models.TextField(blank=True)
    change = models.FloatField()
    moment = models.FloatField()  # This is the sum of each change times its seconds after `start`.

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["source", "span", "by_job", "start", "digest"], name="depth_key")
        ]
        indexes = [models.Index(fields=["namespace", "source", "span", "by_job", "start"], name="depth_namespace")]

    def __str__(self) -> str:
        return f"{self.change:+} {self.reason}"


class Ranking(models.Model):
    """Caches each namespace's jobs that lost the most time in the `length` seconds before `made_at`."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    length = models.IntegerField()
    made_at = models.FloatField()
    jobs = models.JSONField()  # Each item is [[namespace, job], copy-seconds], the most first.

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "length"], name="ranking_key")]

    def __str__(self) -> str:
        return f"jobs over {self.length} s"


class Total(models.Model):
    """Holds a Prometheus counter, or one bucket of a histogram. It never decreases, even when rows are deleted."""

    class Metric(models.TextChoices):
        DELAYS = "delays"  # This has a pool and a phase.
        FAILURES = "failures"
        NAMESPACE_DELAYS = "namespace_delays"
        NAMESPACE_FAILURES = "namespace_failures"  # Each namespace that has its own histogram has one of these too.

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    metric = models.CharField(max_length=32, choices=Metric)
    namespace = models.TextField(blank=True)
    pool = models.TextField(blank=True)
    phase = models.CharField(max_length=16, blank=True)
    bucket = models.SmallIntegerField(default=0)
    count = models.BigIntegerField(default=0)
    seconds = models.FloatField(default=0)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["source", "metric", "namespace", "pool", "phase", "bucket"], name="total_key"
            )
        ]

    def __str__(self) -> str:
        return f"{self.count} {self.metric}"

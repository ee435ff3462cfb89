"""Ranks the jobs of a crowded source ahead of time, since that takes a sum for every job that waited."""

import time

from dashboard.delays import queues
from dashboard.delays.models import DAY, Ranking
from dashboard.delays.selection import RANGES, Selection
from dashboard.ledger.models import Source
from dashboard.ledger.sources import locked

CROWDED = 2000  # Rows of `Depth`. A page sums up to this many itself.
SHORT_EVERY, LONG_EVERY = 60, 600  # Seconds between rankings of a range of up to a day, and of a longer one.


def refresh(source: Source) -> bool:
    """Says whether anything changed."""
    stored, everything = Ranking.objects.filter(source=source), Selection([source])
    made = dict(stored.values_list("length", "made_at"))
    changed = False
    for length, window in ((chosen.length, chosen.ending(source.now)) for chosen in RANGES.values()):
        now = time.time()
        if 0 <= now - made.get(length, 0) < (SHORT_EVERY if length <= DAY else LONG_EVERY):
            continue
        if queues.rows_of(source, everything, window, by_job=True)[CROWDED:].exists():
            jobs = queues.lost_by(queues.JOB, source, everything, window, queues.MOST_ROWS)
            with locked(source.pk):
                stored.update_or_create(source=source, length=length, defaults={"made_at": now, "jobs": jobs})
            changed = True
        elif length in made:
            stored.filter(length=length).delete()
            changed = True
    return changed

"""Ranks the jobs of a busy source ahead of time, since ranking takes a sum for every job that waited."""

import time
from collections import Counter

from dashboard.delays import queues
from dashboard.delays.models import DAY, Ranking
from dashboard.delays.selection import RANGES, Selection
from dashboard.ledger.models import Source
from dashboard.ledger.sources import locked

MOST_ROWS_ON_DEMAND = 2000  # A page sums up to this many rows of `Depth` itself.
# A range of up to a day is ranked again after the first number of seconds, and a longer one after the second.
SHORT_EVERY, LONG_EVERY = 60, 600


def worst_of_each_namespace(jobs: queues.Lost) -> queues.Lost:
    """Keeps enough of a ranking to give the worst jobs of any team."""
    places: Counter[str] = Counter()
    kept = []
    for names, lost in jobs:
        places[names[0]] += 1
        if places[names[0]] <= queues.MOST_ROWS:
            kept.append((names, lost))
    return kept


def refresh(source: Source) -> bool:
    """Updates the source's rankings that are due, and returns whether any changed."""
    stored, everything = Ranking.objects.filter(source=source), Selection([source])
    made = dict(stored.values_list("length", "made_at"))
    changed = False
    for length, window in ((chosen.length, chosen.ending(source.now)) for chosen in RANGES.values()):
        now = time.time()
        if 0 <= now - made.get(length, 0) < (SHORT_EVERY if length <= DAY else LONG_EVERY):
            continue
        if queues.rows_of(source, everything, window, by_job=True)[MOST_ROWS_ON_DEMAND:].exists():
            jobs = worst_of_each_namespace(queues.lost_by(queues.JOB, source, everything, window, None))
            with locked(source.pk):
                stored.update_or_create(source=source, length=length, defaults={"made_at": now, "jobs": jobs})
            changed = True
        elif length in made:
            stored.filter(length=length).delete()
            changed = True
    return changed

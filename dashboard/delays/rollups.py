"""Keeps histograms of samples, which serve charts at a cost that does not grow with the number of samples.

Each bucket is 2% wider than the one before and keeps a count and a sum. Both are whole numbers, so a sample that
changes can be subtracted exactly.
"""

import struct
from bisect import bisect_left
from collections import defaultdict
from math import log

from dashboard.delays.models import CROWD_CLASSES, HOUR, KEPT_FOR, MINUTE, PHASES, Rollup, Sample
from dashboard.ledger import bulk
from dashboard.ledger.models import Source

GROWTH = 1.02
BUCKETS = 1300  # The buckets reach from a millisecond to over four years.
# There is a series for each phase, and then one of `starting` for each class of concurrent starts.
SERIES = len(PHASES) + len(CROWD_CLASSES) + 1
CELL = struct.Struct("<HIq")  # A cell is its index (series * BUCKETS + bucket), a count and a sum of milliseconds.
CELL_INDEX = struct.Struct("<H12x")  # This reads only a cell's index.

Cells = dict[int, tuple[int, int]]
Key = tuple[int, int, str]  # The parts are a `Rollup`'s span, start and pool.


def bucket_of(milliseconds: int) -> int:
    return min(1 + int(log(milliseconds, GROWTH)), BUCKETS - 1) if milliseconds else 0


def add(cells: Cells, cell: int, count: int, milliseconds: int) -> None:
    before = cells.get(cell, (0, 0))
    cells[cell] = before[0] + count, before[1] + milliseconds


def merged(packed: bytes, changes: Cells) -> bytes:
    """Applies changes to packed cells. It unpacks only the cells that change, which are few among a day's."""
    result = bytearray(packed)
    offsets = dict(zip(CELL_INDEX.iter_unpack(packed), range(0, len(packed), CELL.size), strict=True))
    emptied = []
    for cell, (count, milliseconds) in changes.items():
        if (at := offsets.get((cell,))) is None:
            result += CELL.pack(cell, count, milliseconds) if count > 0 else b""
        elif (before := CELL.unpack_from(packed, at))[1] + count > 0:
            CELL.pack_into(result, at, cell, before[1] + count, before[2] + milliseconds)
        else:
            emptied.append(at)
    for at in sorted(emptied, reverse=True):
        del result[at : at + CELL.size]
    return bytes(result)


class RollupChanges:
    """Collects added and removed samples, so that each roll-up is written once."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.oldest = {span: source.now - seconds for span, seconds in KEPT_FOR.items()}
        # A sample is counted under the finest span that is still kept for its time.
        self.periods: defaultdict[Key, Cells] = defaultdict(dict)

    def count(self, sample: Sample, sign: int) -> None:
        span = MINUTE if sample.started_at >= self.oldest[MINUTE] else HOUR
        cells = self.periods[span, int(sample.started_at // span * span), sample.pool]
        values = [(series, getattr(sample, phase)) for series, phase in enumerate(PHASES)]
        values.append((len(PHASES) + bisect_left(CROWD_CLASSES, sample.crowd), sample.starting))
        for series, seconds in values:
            if seconds is not None:
                milliseconds = round(seconds * 1000)
                add(cells, series * BUCKETS + bucket_of(milliseconds), sign, sign * milliseconds)

    def save(self) -> None:
        source = self.source
        changed: defaultdict[Key, Cells] = defaultdict(dict)
        for (finest, start, pool), cells in self.periods.items():
            spans = [span for span, oldest in self.oldest.items() if span >= finest and start >= oldest]
            steps = [(cell, *step) for cell, step in cells.items() if any(step)]
            for span in spans if steps else ():
                sums = changed[span, start // span * span, pool]
                for step in steps:
                    add(sums, *step)
        rows = Rollup.objects.filter(
            source=source,
            span__in=KEPT_FOR,
            start__in={start for _, start, _ in changed},
            pool__in={pool for *_, pool in changed},
        )
        stored = {row[:3]: bytes(row[3]) for row in rows.values_list("span", "start", "pool", "cells")}
        bulk.execute(
            f"INSERT INTO {Rollup._meta.db_table} (source_id, span, start, pool, cells) VALUES (%s, %s, %s, %s, %s) "
            "ON CONFLICT (source_id, span, start, pool) DO UPDATE SET cells = excluded.cells",
            [(source.pk, *key, merged(stored.get(key, b""), cells)) for key, cells in changed.items()],
        )

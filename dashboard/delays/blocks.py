"""Keeps a packed copy of the samples' values, so that exact percentiles need not read one row for each sample."""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable
from math import nan

from dashboard.delays.models import DAY, Block, Sample
from dashboard.ledger import bulk
from dashboard.ledger.models import Source

SIZE = 4096  # Allocations with neighbouring ids share a block. This bounds what one change has to rewrite.
RECORD = struct.Struct("<5d")  # A record is the start time and then each phase. NaN means unknown.
Key = tuple[int, int, str]  # The parts are a `Block`'s start, number and pool.


def records_of(samples: Iterable[Sample]) -> defaultdict[Key, list[bytes]]:
    records: defaultdict[Key, list[bytes]] = defaultdict(list)
    for s in samples:
        record = RECORD.pack(s.started_at, nan if s.queued is None else s.queued, s.held, s.starting, s.total)
        records[int(s.started_at // DAY * DAY), s.block, s.pool].append(record)
    return records


def without(packed: bytes, unwanted: list[bytes]) -> bytes:
    if not unwanted:
        return packed
    records = Counter(packed[at : at + RECORD.size] for at in range(0, len(packed), RECORD.size))
    return b"".join((records - Counter(unwanted)).elements())


def save(source: Source, withdrawn: Iterable[Sample], new: Iterable[Sample]) -> None:
    removed, added = records_of(withdrawn), records_of(new)
    keys = removed.keys() | added.keys()
    rows = Block.objects.filter(source=source, start__in={key[0] for key in keys}, number__in={key[1] for key in keys})
    stored = {row[:3]: bytes(row[3]) for row in rows.values_list("start", "number", "pool", "records")}
    bulk.execute(
        f"INSERT INTO {Block._meta.db_table} (source_id, start, number, pool, records) VALUES (%s, %s, %s, %s, %s) "
        "ON CONFLICT (source_id, start, number, pool) DO UPDATE SET records = excluded.records",
        [(source.pk, *key, without(stored.get(key, b""), removed[key]) + b"".join(added[key])) for key in keys],
    )

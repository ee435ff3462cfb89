"""`whywait import nomad` against `json.loads`, on a real recording repeated with new ids, names and times."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

from tests.benchmarks.measuring import report, scratch_product
from tests.support.postgres import Postgres
from tests.support.product import COMMAND
from tests.support.recordings import stream_of

VARYING = re.compile(r"(\b\d{19}\b|\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|churn-)")


def write_stream(path, events):
    """Returns how many events it wrote."""
    lines = [line.decode() for line in stream_of("churn")]
    parsed = [event for line in lines for event in json.loads(line).get("Events", ())]
    nodes = {event["Key"] for event in parsed if event["Topic"] == "Node"}
    parts = VARYING.split("".join(lines))
    nanos = [int(part) for part in parts[1::2] if part.isdigit()]
    span, rng = (max(nanos) - min(nanos)) // 10**9 + 1, random.Random(1)

    def varied(part, round):
        if part.isdigit():
            return str(int(part) + round * span * 10**9)
        if part == "churn-":
            return f"job{round}-"
        if "T" in part:
            moment = datetime.fromisoformat(f"{part}Z").timestamp()
            return datetime.fromtimestamp(moment + round * span, UTC).isoformat()[:19] if moment > 0 else part
        return part if part in nodes else str(uuid.UUID(int=rng.getrandbits(128)))

    rounds, originals = -(-events // len(parsed)), parts[1::2]
    with path.open("w") as file:
        for round in range(rounds):
            new = {part: varied(part, round) for part in set(originals)}
            parts[1::2] = map(new.get, originals)
            file.write("".join(parts))
    return rounds * len(parsed)


def parsing_time(path):
    began = time.perf_counter()
    with path.open("rb") as file:
        for line in file:
            json.loads(line)
    return time.perf_counter() - began


def import_time(path, postgres=None):
    """Seconds and peak megabytes of the whole command, start-up included, on a database that exists."""
    with scratch_product(postgres) as product:
        product.run("migrate")
        began = time.perf_counter()
        command = [*COMMAND, "import", "nomad", path, "--source", "bench"]
        process = subprocess.Popen(command, env=product.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return time.perf_counter() - began, usage.ru_maxrss / 1024


def main(events=100_000):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "stream.ndjson"
        count = write_stream(path, events)
        parsing, (seconds, memory) = parsing_time(path), import_time(path)
        detail = (
            f"{count:,} events of {path.stat().st_size / count:,.0f} bytes: {seconds:.1f} s against {parsing:.1f} s"
        )
        report("import into SQLite / json.loads", seconds / parsing, 4, detail=detail)
        with Postgres(durable=True) as server:
            report("import into PostgreSQL / json.loads", import_time(path, server.url)[0] / parsing)
        many = write_stream(path, events * 10)
        long_seconds, long_memory = import_time(path)
        report(
            "time per event at 10x the events",
            long_seconds / many / (seconds / count),
            1.3,
            detail=f"{long_seconds:.0f} s",
        )
        report(
            "peak memory at 10x the events",
            long_memory / memory,
            detail=f"{long_memory:.0f} MB against {memory:.0f} MB",
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

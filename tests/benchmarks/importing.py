"""`whywait import nomad` against `json.loads`, on real recordings repeated with new nodes, jobs, needs and times."""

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
from itertools import cycle
from pathlib import Path

from tests.benchmarks.large_nomad import varied_constraints, varied_node
from tests.benchmarks.measuring import report, scratch_product
from tests.support.postgres import Postgres
from tests.support.product import COMMAND
from tests.support.recordings import stream_of

RECORDINGS = ("churn", "memory_exhausted")
VARYING = re.compile(
    r"(\b\d{19}\b|\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|churn-|crunch"
    r'|"StatusUpdatedAt":\d{10})'
)


def varied_line(line, round):
    """Gives a round's nodes their own sizes and attributes, and its jobs their own sizes and constraints."""
    if '"Topic":"Node"' not in line and '"Topic":"Job"' not in line:
        return line
    parsed = json.loads(line)
    for event in parsed["Events"]:
        payload, own = event["Payload"], random.Random(event["Key"])
        if event["Topic"] == "Node":
            payload["Node"] = varied_node(payload["Node"], own, round, event["Key"])
        elif event["Topic"] == "Job":
            payload["Job"]["Constraints"] = varied_constraints(own)
            for task in (task for group in payload["Job"]["TaskGroups"] for task in group["Tasks"]):
                task["Resources"]["MemoryMB"] = own.randrange(100, 80_000)
    return json.dumps(parsed, separators=(",", ":")) + "\n"


def write_stream(path, events):
    """Returns how many events it wrote. Each round has its own nodes, jobs and needs, and some jobs stay waiting."""
    recordings = [[line.decode() for line in stream_of(name)] for name in RECORDINGS]
    written, clock, rng = 0, 1_800_000_000, random.Random(1)

    def varied(part, round, shift):
        if part.isdigit():
            return str(int(part) + shift * 10**9)
        if part in ("churn-", "crunch"):
            return f"job{round}-"
        if part.startswith('"StatusUpdatedAt":'):
            return f'"StatusUpdatedAt":{int(part[-10:]) + shift}'
        if "T" in part:
            moment = datetime.fromisoformat(f"{part}Z").timestamp()
            return datetime.fromtimestamp(moment + shift, UTC).isoformat()[:19] if moment > 0 else part
        return str(uuid.UUID(int=rng.getrandbits(128)))

    split = [
        (VARYING.split("".join(lines)), sum(len(json.loads(x).get("Events", ())) for x in lines))
        for lines in recordings
    ]
    with path.open("w") as file:
        for round, (template, count) in enumerate(cycle(split)):
            if written >= events:
                break
            parts, originals = list(template), template[1::2]
            seconds = [int(part) // 10**9 for part in originals if part.isdigit()]
            new = {part: varied(part, round, clock - min(seconds)) for part in sorted(set(originals))}
            parts[1::2] = map(new.get, originals)
            file.writelines(varied_line(line, round) for line in "".join(parts).splitlines(keepends=True))
            written, clock = written + count, clock + max(seconds) - min(seconds) + 1
    return written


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


def main(events=300_000):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "stream.ndjson"
        few = write_stream(path, events // 10)
        short_seconds, short_memory = import_time(path)
        count = write_stream(path, events)
        parsing, (seconds, memory) = parsing_time(path), import_time(path)
        size = f"{count:,} events of {path.stat().st_size / count:,.0f} bytes"
        detail = f"{size}: {seconds:.1f} s against {parsing:.1f} s"
        report("import into SQLite / json.loads", seconds / parsing, 3, detail=detail)
        report("time per event / that with a tenth of everything", seconds / count / (short_seconds / few), 1.3)
        report("peak memory", memory / short_memory, detail=f"{memory:.0f} MB against {short_memory:.0f} MB")
        with Postgres(durable=True) as server:
            report("import into PostgreSQL / json.loads", import_time(path, server.url)[0] / parsing)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Start estimates on the log of a real queue, in the Standard Workload Format of the Parallel Workloads Archive.

Run with `python -m tests.benchmarks.workload_log FILE.swf [MOMENTS]`. At each moment it pushes the history until then,
with its times shifted to end now, and compares the estimates in `waits/` with the starts that followed.
"""

import random
import re
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.benchmarks.estimates import Score, summarise, unix, usual_remaining
from tests.benchmarks.measuring import report, scratch_product
from tests.support.events import lines
from tests.support.programs import eventually

HISTORY = 10 * 86_400


class LoggedJob(NamedTuple):
    name: str
    user: str
    processors: int
    submitted: float
    started: float
    ended: float


def read_log(text):
    rows = (line.split() for line in text.splitlines() if line.strip() and not line.startswith(";"))
    for name, submitted, waited, ran, processors, *others in rows:
        if min(float(waited), float(ran), int(processors) - 1) >= 0:
            started = float(submitted) + float(waited)
            yield LoggedJob(name, others[6], int(processors), float(submitted), started, started + float(ran))


def events_until(moment, jobs, processors):
    """The machine is one node, and a user's work is one job. Without `processors`, no sizes are sent."""
    events = [{"type": "node.seen", "time": moment - HISTORY, "node": "machine", "cpu": processors}]
    for job in jobs:
        work = {"job": f"user-{job.user}", "name": job.name}
        copy = work | {"allocation": job.name, "node": "machine"}
        events += [
            work | {"type": "work.waiting", "time": job.submitted, "cpu": processors and job.processors},
            copy | {"type": "allocation.started", "time": job.started},
            copy | {"type": "allocation.ended", "time": job.ended, "outcome": "succeeded"},
        ]
    return sorted((event for event in events if event["time"] <= moment), key=lambda event: event["time"])


def score_moment(product, source, moment, jobs, processors):
    """Returns the scores, the number of waits, and the seconds from the end of the push until they had estimates."""
    known = {job.name: job for job in jobs if job.submitted <= moment and job.ended > moment - HISTORY}
    pusher, now = product.client(product.token("ingest", source=source)), time.time()
    events = [each | {"time": each["time"] - moment + now} for each in events_until(moment, known.values(), processors)]
    for first in range(0, len(events), 10_000):
        pusher.post("events/", content=lines(*events[first : first + 10_000])).raise_for_status()
    pushed_at = time.time()

    def worked_out():
        time.sleep(0.2)
        waits = product.rows("waits", source=source, open="true", reason="capacity")
        return all("not been worked out" not in (wait["no_estimate"] or "") for wait in waits) and waits

    waits = eventually(worked_out, 60)
    delay, scores = time.time() - pushed_at, []
    for job, estimate in ((known[wait["name"]], wait["estimate"]) for wait in waits if wait["estimate"]):
        past = [
            each.started - each.submitted for each in known.values() if each.user == job.user and each.started <= moment
        ]
        usual = usual_remaining(past, moment - job.submitted)
        scores.append(Score(unix(estimate["p50"]) - now, unix(estimate["p90"]) - now, job.started - moment, usual))
    return scores, len(waits), delay


def main(path, moments=20):
    text, draw = Path(path).read_text(), random.Random(0)
    jobs, processors = list(read_log(text)), int(re.search(r"MaxProcs: (\d+)", text)[1])
    for sizes in (processors, None):
        results = []
        with scratch_product() as product:
            product.start()
            while len(results) < int(moments):
                moment = draw.uniform(jobs[0].submitted + HISTORY, jobs[-1].submitted)
                if any(job.submitted <= moment < job.started for job in jobs):
                    results.append(score_moment(product, f"log-{len(results)}", moment, jobs, sizes))
        scores, counts, delays = zip(*results, strict=True)
        what = f"{sum(counts):,} waits, {'with' if sizes else 'without'} sizes"
        summarise(what, [score for own in scores for score in own])
        report("  the longest from a push to its estimates", max(delays), 5, " s", f"median {median(delays):.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])

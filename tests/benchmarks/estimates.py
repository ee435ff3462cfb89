"""Start estimates, each made with only what was known then, against the starts that followed.

Run with `python -m tests.benchmarks.estimates [simulated] [simulator] [long_queue] [nomad]`.
"""

import random
import sys
import time
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from dashboard.forecast.methods import Estimator, rehearse
from dashboard.forecast.record import Method, Trial
from dashboard.forecast.scene import as_it_was
from dashboard.simulate.model import Copy, Host, Requirement, SlotLimit
from dashboard.simulate.simulator import simulate
from tests.benchmarks.measuring import report
from tests.support import queues

KNOWN, UNKNOWN = [Method.SIMULATION, Method.SURVIVAL], [Method.SIMULATION, Method.IN_ORDER, Method.SURVIVAL]


class Score(NamedTuple):
    """All of these are seconds from when the estimate was made."""

    p50: float
    p90: float
    actual: float
    usual: float  # This is the job's median wait so far, less the time that this copy has waited.


def usual_remaining(past_waits, age):
    return max(median(past_waits or [0]) - age, 0)


def summarise(what, scores, target=None):
    within = [100 * sum(score.actual <= score[bound] for score in scores) / len(scores) for bound in (0, 1)]
    verdict = "within" if 40 <= within[0] <= 60 and 85 <= within[1] <= 95 else "OUTSIDE"
    print(f"{what}: {within[0]:.0f}% by p50, {within[1]:.0f}% by p90 ({verdict} 40-60 and 85-95), of {len(scores):,}")
    own, usual = (median(abs(score[field] - score.actual) for score in scores) for field in (0, 3))
    report("  median error, against the job's usual wait", own / usual, target, detail=f"{own:.1f} s and {usual:.1f} s")


def score_days(history, methods, moments):
    """Estimates at even moments after the first fifth. With an unknown scheduler, a rehearsal starts the record."""
    end = max(stint.wanted_at for stint in history.stints)
    draw, scores, sampled, rehearsed, chosen = random.Random(0), [], [], None, defaultdict(int)
    for number in range(moments):
        now = end * (0.2 + 0.8 * number / moments)
        scene, outcomes = as_it_was(history, now)
        if not scene.waiters:
            continue
        latest = [stint for stint in scene.stints if stint.ended_at][-2000:]
        scene = scene._replace(stints=latest + [stint for stint in scene.stints if not stint.ended_at])
        scene = scene._replace(spells=scene.spells[-2000:])
        if rehearsed is None:
            rehearsed = rehearse(scene, methods) if methods is UNKNOWN else []
        trials = [Trial(bounds, min(start, now) - made, start <= now) for bounds, made, start in sampled]
        estimator = Estimator(scene)
        best = estimator.best([*rehearsed, *trials][-600:], methods)
        waits = defaultdict(list)
        for stint in scene.stints:
            waits[stint.job].append(stint.began_at - stint.wanted_at)
        rows = draw.sample(range(len(scene.waiters)), min(len(scene.waiters), 10))
        for row, answers in zip(rows, estimator.answers(rows, methods), strict=True):
            waiter = scene.waiters[row]
            sampled.append((answers, now, outcomes[waiter.id]))
            chosen[best[row].method if best[row] else "none"] += 1
            if best[row]:
                usual = usual_remaining(waits[waiter.job], now - waiter.wanted_at)
                scores.append(Score(*best[row][:2], outcomes[waiter.id] - now, usual))
    return scores, ", ".join(f"{method} {count}" for method, count in chosen.items())


def simulated(moments=60):
    for what, make, methods, target in (
        ("A build cluster", lambda seed: queues.build_cluster(seed, 1.5), KNOWN, 0.5),
        ("An unknown backfilling scheduler", lambda seed: queues.supercomputer(seed, 12), UNKNOWN, None),
    ):
        results = [score_days(make(seed), methods, moments) for seed in (1, 2, 3)]
        summarise(what, [score for scores, _ in results for score in scores], target)
        print(f"  methods in each of three runs: {'; '.join(chosen for _, chosen in results)}")


def simulator():
    for nodes, needs in ((20, 20), (5000, 2000)):
        draw = random.Random(0)
        hosts = [Host((16_000, 32_000))] * nodes
        sizes = [(draw.randrange(500, 8000), draw.randrange(500, 16_000)) for _ in range(needs)]
        requirements = [Requirement(size, draw.choice((30, 50, 70)), limits=(0,)) for size in sizes]
        copies = [
            Copy(draw.choice(requirements), number * 170 / nodes, draw.lognormvariate(6, 0.8), draw.uniform(1, 20))
            for number in range(100_000)
        ]
        began = time.process_time()
        result = simulate(hosts, copies, [SlotLimit(2, until_started=True, per_host=True)])
        waited = sum(placed > copy.arrives_at for placed, copy in zip(result.placed_at, copies, strict=True))
        took = time.process_time() - began
        report(f"100,000 copies of {needs:,} needs on {nodes:,} nodes", took, 10, " s", f"{waited:,} queued")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("simulated", "simulator", "long_queue", "nomad"):
        globals()[part]()

"""Start estimates, each made with only what was known then, against the starts that followed.

Run with `python -m tests.benchmarks.estimates [simulated] [simulator] [long_queue] [nomad]`.
"""

import random
import sys
import time
from collections import defaultdict
from contextlib import closing
from datetime import datetime
from statistics import median
from typing import NamedTuple

from dashboard.forecast.methods import Estimator, rehearse
from dashboard.forecast.record import Method, Trial
from dashboard.forecast.scene import as_it_was
from dashboard.simulate.model import Copy, Host, Requirement, SlotLimit
from dashboard.simulate.simulator import simulate
from tests.benchmarks.measuring import report, scratch_product
from tests.support import queues
from tests.support.nomad import Lab, job, task
from tests.support.programs import eventually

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
            rehearsed = rehearse(scene, methods, cpu_seconds=60) if methods is UNKNOWN else []
        trials = [Trial(bounds, min(start, now) - made, start <= now, made) for bounds, made, start in sampled]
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
            Copy(
                draw.choice(requirements),
                number * (190 if nodes < 100 else 60) / nodes,
                draw.lognormvariate(6, 0.8),
                draw.uniform(1, 20),
            )
            for number in range(100_000)
        ]
        began = time.process_time()
        result = simulate(hosts, copies, [SlotLimit(2, until_started=True, per_host=True)])
        waited = sum(placed > copy.arrives_at for placed, copy in zip(result.placed_at, copies, strict=True))
        took = time.process_time() - began
        report(f"100,000 copies of {needs:,} needs on {nodes:,} nodes", took, 10, " s", f"{waited:,} queued")


def long_queue():
    with scratch_product() as product:
        print(product.python("from tests.benchmarks.estimates import time_forecasts; time_forecasts()"))


def time_forecasts():
    """Runs in a process that has a database. The pool has 200 nodes, and the queue grows in two steps."""
    from dashboard import facts, ingest
    from dashboard.estimates import renewal
    from dashboard.estimates.models import ForecastRecord
    from dashboard.estimates.tasks import estimate_starts
    from dashboard.explain.reasons import usual
    from dashboard.ledger.models import Source

    def cost():
        ForecastRecord.objects.update(stored_at=0)
        renewal.routine_budget = renewal.CpuBudget(1, 60)
        renewal.source_budget.cache_clear()
        began = time.process_time()
        estimate_starts()
        return time.process_time() - began

    def work(number):
        return facts.WorkKey("default", f"job-{number % 50}", str(number))

    def room(number):
        return facts.Room(500 + number % 50 * 40, 1000 + number % 7 * 500)

    def copy(number):
        began, length = (
            now - (draw.uniform(2000, 9000) if number > 1000 else draw.uniform(0, 300)),
            draw.uniform(200, 900),
        )
        ended = {"ended_at": began + length, "outcome": facts.Outcome.SUCCEEDED} if number > 1000 else {}
        times = {"wanted_at": began - draw.uniform(0, 500), "started_at": began} | ended
        return facts.Allocation(
            work(number), str(number), f"n{number % 200}", began, began, claim=facts.Claim(room(number)), **times
        )

    source, now, draw = Source.objects.create(name="farm", kind="pushed"), time.time(), random.Random(0)
    nodes = [facts.Node(f"n{n}", f"n{n}", now, shape=facts.Shape(room=facts.Room(8000, 16_000))) for n in range(200)]
    ingest.ingest(source.pk, [*nodes, *map(copy, range(5000))])
    report("A run with nothing waiting", 1000 * median(cost() for _ in range(20)), unit=" ms")
    wait, costs = facts.Wait(usual(facts.Reason.CAPACITY)), []
    for numbers in (range(5000, 6000), range(6000, 105_000)):
        details = [facts.Work(work(n), now, priority=n % 3, room=room(n)) for n in numbers]
        queued = [facts.Queue(work(n), now - 200 + n / 1000, (wait,)) for n in numbers]
        ingest.ingest(source.pk, [fact for pair in zip(details, queued, strict=True) for fact in pair])
        costs.append((cost(), cost()))
    report("The first forecast for 1,000 waiting, with its rehearsal", costs[0][0], 3, " s")
    report(
        "A forecast for 100,000 waiting, against one for 1,000",
        costs[1][1] / costs[0][1],
        3,
        detail=f"{costs[1][1]:.2f} s",
    )
    report("Its stored size", len(ForecastRecord.objects.get().forecast_json) / 1000, unit=" kB")


def nomad(seconds=480):
    """Dispatches three jobs in bursts to two real clients, and reads the estimates as a user would."""
    kinds = {"small": (512, 8, 50), "medium": (768, 14, 70), "large": (1280, 20, 50)}  # MB, seconds and priority.
    draw, readings, first_seen = random.Random(1), [], {}
    with scratch_product() as product, closing(Lab(product.folder / "nomad", ("", ""))) as lab:
        for name, (memory, _, priority) in kinds.items():
            sleeps = task(script="exec sleep ${NOMAD_META_seconds}", memory=memory)
            lab.run(job(name, sleeps, Priority=priority, ParameterizedJob={"MetaRequired": ["seconds"]}))
        product.start(NOMAD_ADDR=lab.url)
        eventually(lambda: product.state("nomad") == "live", 60)
        began = next_burst = time.time()
        while (waiting := product.rows("waits", open="true", reason="capacity")) or time.time() < began + seconds:
            now = time.time()
            readings += [(wait, now) for wait in waiting]
            if next_burst <= now < began + seconds:
                for name in draw.choices(list(kinds), (5, 3, 2), k=draw.randint(4, 14)):
                    length = kinds[name][1] * draw.lognormvariate(0, 0.25)
                    lab.put(f"job/{name}/dispatch", {"Meta": {"seconds": f"{length:.1f}"}})
                next_burst = now + draw.uniform(15, 50)
            time.sleep(1)
        placed = {row["job"]: row for row in product.rows("allocations")}
        published = product.api.get("estimates/").json()
    waits = [
        (name.partition("/")[0], unix(row["wanted_at"] or row["placed_at"]), unix(row["placed_at"]))
        for name, row in placed.items()
    ]
    scores = []
    for wait, now in readings:
        if (estimate := wait["estimate"]) and (actual := unix(placed[wait["job"]]["placed_at"]) - now) > 0:
            age, family = now - unix(wait["waiting_since"]), wait["job"].partition("/")[0]
            past = [start - wanted for name, wanted, start in waits if name == family and start <= now]
            scores.append(
                Score(unix(estimate["p50"]) - now, unix(estimate["p90"]) - now, actual, usual_remaining(past, age))
            )
            if now - age > began + 90:
                first_seen.setdefault(wait["id"], age)
    summarise(f"Real Nomad, {len(placed)} dispatches", scores, 0.5)
    report(
        "  the longest from a wait to its estimate",
        max(first_seen.values()),
        5,
        " s",
        f"median {median(first_seen.values()):.1f} s",
    )
    print(f"  {len(scores):,} of {len(readings):,} readings were scored. Its own record: {published}")


def unix(text):
    return datetime.fromisoformat(text).timestamp()


if __name__ == "__main__":
    for part in sys.argv[1:] or ("simulated", "simulator", "long_queue", "nomad"):
        globals()[part]()

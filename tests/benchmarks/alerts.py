"""What one pass over the default alert rules costs with a long queue, against one a tenth as long.

The queue is spread over 200 namespaces, by which the rules of a new install group.

python -m tests.benchmarks.alerts [WAITING]
"""

import os
import sys
import tempfile
import time
import timeit


def main(waiting=100_000):
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"WHYWAIT_DATA_DIR": folder, "DATABASE_URL": ""}
        from dashboard.site.startup import prepare

        prepare(migrate=True)
        measure(waiting)


def measure(waiting):
    from dashboard import facts
    from dashboard.alerts.evaluation import evaluate
    from dashboard.alerts.models import Alert
    from dashboard.explain.reasons import usual
    from dashboard.ingest import ingest
    from dashboard.ledger.models import Source
    from tests.benchmarks.variety import POOLS, Variety, work
    from tests.support.facts import T

    def best(step):
        return min(timeit.repeat(step, number=1, repeat=9))

    def describe_all():
        Alert.objects.update(described_at=0)
        evaluate()

    def queue(number):
        words, count = usual(variety.reason(), variety.sentence()), variety.skewed(range(1, 20))
        own = work(number)._replace(namespace=f"team-{variety.skewed(range(200))}")
        return facts.Queue(own, T + variety.uniform(0, 3000), (facts.Wait(words, count, variety.skewed(POOLS)),))

    source, variety = Source.objects.create(name="ci", kind="pushed"), Variety()
    idle = best(evaluate)
    print(f"idle: {idle * 1000:.1f} ms")
    passes = []
    for first, last in ((0, waiting // 10), (waiting // 10, waiting)):
        ingest(source.pk, [variety.node(number, T) for number in range(first // 20, last // 20)])
        ingest(source.pk, [queue(number) for number in range(first, last)])
        evaluate(time.time() - 400)
        evaluate()
        passes.append(best(evaluate))
        firing = Alert.objects.filter(fired_at__isnull=False).count()
        print(
            f"{last:,} waiting, {firing} alerts firing: a pass takes {passes[-1] / idle:.1f}x idle,"
            f" and one that recounts every alert {best(describe_all) / idle:.1f}x"
        )
    print(f"a pass: {passes[1] * 1000:.0f} ms")
    print(f"ten times the queue: {passes[1] / passes[0]:.2f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""What the failure pages, their API and an idle sweep cost with many failures, against a tenth as many.

python -m tests.benchmarks.failures [FAILURES]
"""

import os
import sys
import tempfile
import timeit
from functools import partial


def main(failures=100_000):
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"WHYWAIT_DATA_DIR": folder, "DATABASE_URL": ""}
        from dashboard.site.startup import prepare

        prepare(migrate=True)
        measure(failures)


def measure(failures):
    from django.contrib.auth.models import User
    from django.test import Client

    from dashboard.ingest import ingest
    from dashboard.ledger.models import Source
    from dashboard.retention.sweeping import sweep
    from tests.retention.support import ended, failure, tail
    from tests.support.facts import key

    def facts_of(number):
        name, at = f"a{number}", number / failures * 3000
        place = {"work": key(f"job-{number % 300}"), "node": f"n{number % 50}"}
        return ended(name, at, **place), failure(name, at, **place), tail(name, "a line of its log\n" * 50)

    def get(url):
        assert client.get(url).status_code == 200

    source = Source.objects.create(name="ci", kind="pushed")
    client = Client(headers={"Host": "localhost"})
    client.force_login(User.objects.create_superuser("operator"), "django.contrib.auth.backends.ModelBackend")
    urls = [f"/failures/{query}" for query in ("", "?source=ci", "?source=ci&job=job-7", "?node=n7", "?q=absent")]
    urls += [f"/api/v1/failures/{query}" for query in ("", "?source=ci", "?source=ci&job=job-7", "?node=n7")]
    urls += [f"/failures/{failures // 10}/", "/work/1/"]
    steps = {url: partial(get, url) for url in urls} | {"idle sweep": sweep}
    costs = []
    for first, last in ((0, failures // 10), (failures // 10, failures)):
        ingest(source.pk, [fact for number in range(first, last) for fact in facts_of(number)])
        costs.append({name: min(timeit.repeat(step, number=1, repeat=5)) for name, step in steps.items()})
    for name in steps:
        few, many = costs[0][name], costs[1][name]
        print(f"{name:42} {few * 1000:6.1f} ms {many * 1000:6.1f} ms  ratio {many / few:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

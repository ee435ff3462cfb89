"""What the failure pages, their API and an idle sweep cost with many failures, against a tenth as many.

python -m tests.benchmarks.failures [FAILURES]
"""

import os
import sys
import tempfile
import timeit
from functools import partial
from urllib.parse import urlencode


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
    from dashboard.site.expiry import sweep
    from tests.benchmarks.variety import EXIT_CODES, Variety, node_name, work
    from tests.retention.support import ended, failure, tail

    def facts_of(number):
        name, at = f"a{number}", number / failures * 3000
        # Jobs and nodes grow with the failures, and a few of each have most of them.
        job, node = variety.skewed(range(number // 10 + 1)), variety.skewed(range(number // 50 + 1))
        place, code = {"work": work(job), "node": node_name(node)}, variety.skewed(EXIT_CODES)
        cause = variety.choice((f"Exit Code: {code}", variety.sentence()))
        return ended(name, at, **place), failure(name, at, cause, exit_code=code, **place), tail(name, variety.log())

    def get(url):
        assert client.get(url).status_code == 200

    source, variety = Source.objects.create(name="ci", kind="pushed"), Variety()
    # The busiest job and node fill a page at either size.
    job, node = f"?{urlencode({'source': 'ci', 'job': work(0).job})}", f"?node={node_name(0)}"
    client = Client(headers={"Host": "localhost"})
    client.force_login(User.objects.create_superuser("operator"), "django.contrib.auth.backends.ModelBackend")
    urls = [f"/failures/{query}" for query in ("", "?source=ci", job, node, "?q=absent")]
    urls += [f"/api/v1/failures/{query}" for query in ("", "?source=ci", job, node)]
    urls += [f"/failures/{failures // 10}/", "/work/1/"]
    steps = {url: partial(get, url) for url in urls} | {"idle sweep": sweep}
    costs = []
    for first, last in ((0, failures // 10), (failures // 10, failures)):
        ingest(source.pk, [fact for number in range(first, last) for fact in facts_of(number)])
        costs.append({name: min(timeit.repeat(step, number=1, repeat=5)) for name, step in steps.items()})
    for name in steps:
        few, many = costs[0][name], costs[1][name]
        print(f"{name:64} {few * 1000:6.1f} ms {many * 1000:6.1f} ms  ratio {many / few:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

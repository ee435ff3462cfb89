"""Short ways to make and read delays."""

from dashboard.delays.tasks import measure_batch
from dashboard.ingest import ingest
from tests.support.facts import allocation


def ran(name, placed, started, **more):
    return allocation(name, started, None, placed=placed, started=started, **more)


def measure():
    while measure_batch():
        pass


def measured(source, *facts):
    ingest(source.pk, facts)
    measure()

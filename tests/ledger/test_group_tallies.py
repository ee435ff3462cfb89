from importlib import import_module

from django.apps import apps
from hypothesis import given, settings
from hypothesis import strategies as st

from dashboard import facts
from dashboard.ingest import ingest
from dashboard.ledger.models import GroupTally, Source, WaitRecord
from tests.support.facts import T, allocation, key, queue

WORKS = st.builds(key, st.sampled_from(["a/1", "a/2", "b"]), st.just("g"), st.sampled_from(["default", "data"]))
FACTS = st.one_of(
    st.builds(facts.Work, WORKS, st.just(T), st.sampled_from(["", "a"])),
    st.builds(queue, st.just(0), st.integers(0, 3), st.sampled_from(["capacity", "port"]), WORKS),
    st.builds(
        allocation,
        st.sampled_from("xyz"),
        st.just(0),
        st.sampled_from(["starting", None]),
        node=st.sampled_from(["n1", "n2"]),
        work=WORKS,
    ),
)


def stored():
    tallies = GroupTally.objects.values_list(*(field.attname for field in GroupTally._meta.fields[1:]))
    return set(tallies), set(WaitRecord.objects.filter(ended_at=None).values_list("pk", "namespace", "family"))


@settings(max_examples=25)
@given(st.lists(st.lists(FACTS, min_size=1, max_size=5), min_size=1, max_size=4))
def test_the_running_totals_equal_those_that_an_upgrade_counts_afresh(db, batches):
    Source.objects.all().delete()
    source = Source.objects.create(name="ci", kind="pushed")
    for batch in batches:
        ingest(source.pk, batch)
    kept = stored()
    GroupTally.objects.all().delete()
    WaitRecord.objects.update(namespace="", family=0)
    import_module("dashboard.ledger.migrations.0006_count_groups").count_groups(apps, None)
    assert stored() == kept

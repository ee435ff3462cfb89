"""The holders of a full node, as the API and the Why page show them."""

import re

import pytest
from msgspec.structs import replace

from dashboard.client.why import describe_holders
from dashboard.common.viewer import READER, reader_of
from dashboard.explain.diagnose import diagnose
from dashboard.explain.table import NodeTable
from dashboard.facts import BATCH, SERVICE, Claim, Need, Queue, Room, Shape, Wait, Work
from dashboard.ingest import ingest
from dashboard.ledger.models import AllocationRecord, WorkRecord
from dashboard.ledger.wait_details import details_of, placed_allocation_of
from dashboard.sources.nomad.dialect import NOMAD_DIALECT
from dashboard.waits.queries import get_wait
from tests.support.facts import T, allocation, key, node
from tests.support.following import rows


@pytest.fixture
def wait(api, source):
    def holding(work, memory, kind, reason=None):
        return replace(allocation(work.job, 0, reason, work=work), claim=Claim(Room(20, memory), kind=kind))

    full, dispatches = node(shape=Shape(room=Room(2000, 2048))), [key(f"load/dispatch-{n}") for n in range(3)]
    stuck = [fact for work in dispatches for fact in (Work(work, T, "load"), holding(work, 400, BATCH, "template"))]
    ingest(
        source.pk, [full, holding(key("tiny"), 16, SERVICE), holding(key("db", namespace="pay"), 500, SERVICE), *stuck]
    )
    table = NodeTable(NOMAD_DIALECT)
    table.set_node(full)
    for row in AllocationRecord.objects.all():
        table.add("n1", row.key, placed_allocation_of(row))
    found = diagnose(Need(room=Room(20, 1000)), table, T)
    ingest(source.pk, [found, Queue(key("victim"), T, (Wait(found.explanation, diagnosis=found.key),))])
    return api.get(f"/api/v1/waits/{rows(api, 'waits', job='victim')[0]['id']}/").json()


def test_the_api_lists_holders_largest_first_with_their_sizes(wait):
    assert [(h["namespace"], h["parent"], h["memory"], h["cpu"], h["kind"], h["stuck"]) for h in wait["holders"]] == [
        ("pay", "", 500, 20, "service", None),
        *[("default", "load", 400, 20, "batch", "template")] * 3,
        ("default", "", 16, 20, "service", None),
    ]


def test_the_page_groups_dispatches_links_to_their_wait_and_draws_the_shortfall(wait, viewer):
    page = viewer.get(wait["url"]).text
    table = page[page.index('class="held-by"') :]
    assert re.findall(r">([\d,]+) MB</td>", table) == ["1,200", "500", "16"]
    [link] = re.findall(r'href="([^"]+)">stuck: template', table)
    assert link in [work.get_absolute_url() for work in WorkRecord.objects.filter(parent="load")]
    assert '<i class="short" style="width:24.6%" title="668 MB more than is free">' in page


def test_holders_that_the_reader_may_not_see_are_one_unnamed_total(wait):
    found = details_of(reader_of("pay"), get_wait(READER, wait["id"]), 0, 10)
    assert [(holder.job, holder.copies, holder.memory, holder.stuck, holder.labels) for holder in found.holders] == [
        ("another team's work", 4, 1216, None, ()),
        ("db", 1, 500, None, []),
    ]
    assert [group.total.work is None for group in found.holder_groups] == [True, False]


def test_the_terminal_groups_dispatches_too(wait):
    assert describe_holders(wait["holders"])[:2] == ["load g x3 (n1, 1,200 MB, stuck: template)", "db g (n1, 500 MB)"]
    dispatch = next(holder for holder in wait["holders"] if holder["parent"])
    assert describe_holders([dispatch])[0].startswith(f"{dispatch['job']} g (")

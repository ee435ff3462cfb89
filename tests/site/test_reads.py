"""Views read only through query functions.

The source is checked here. The `direct_reads` fixture also watches the queries of every test, for lazy ones.
"""

import ast

import pytest
from django.template import Context, Template

from api.ledger import WorkSerializer
from dashboard.common.viewer import READER, Viewer
from dashboard.ledger.models import WorkRecord
from dashboard.web import why
from tests.support.delays import measured
from tests.support.facts import queue
from tests.support.programs import ROOT

ORM_ATTRIBUTES = {
    *("objects", "_default_manager", "_base_manager", "queryset", "all", "exclude", "order_by", "values_list"),
    *("select_related", "prefetch_related", "annotate", "aggregate", "exists", "refresh_from_db"),
}
ORM_IMPORTS = {"get_object_or_404", "get_list_or_404", "connection", "QuerySet", "Q", "F", "querysets", "find_work"}


def orm_uses(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and node.attr in ORM_ATTRIBUTES:
            yield node.attr
        if isinstance(node, ast.ImportFrom):
            yield from ORM_IMPORTS & {*(node.module or "").split("."), *(alias.name for alias in node.names)}


def test_no_view_names_a_manager_or_builds_a_query():
    files = [path for folder in ("api", "dashboard/web") for path in (ROOT / folder).rglob("*.py")]
    assert len(files) > 30
    assert [f"{path} uses {name}" for path in files for name in orm_uses(path.read_text())] == []


@pytest.mark.parametrize(
    "code", ["Source.objects", "node.allocations.order_by('id')", "from dashboard.ledger.querysets import waits"]
)
def test_the_check_of_the_source_catches_a_direct_read(code):
    assert list(orm_uses(code))


@pytest.fixture
def bare_work(source):
    """Returns work whose source has not been loaded."""
    measured(source, queue(0))
    return WorkRecord.objects.get()


@pytest.mark.parametrize(
    ("read", "blamed"),
    [
        (lambda work: Template("{{ work.source.name }}").render(Context({"work": work})), "The template"),
        (lambda work: WorkSerializer(work).data, "The serializer"),
        (lambda work: why.timeline(READER, work), "dashboard/web/why.py"),
    ],
)
def test_a_lazy_query_is_caught(bare_work, direct_reads, monkeypatch, read, blamed):
    monkeypatch.setattr(WorkSerializer, "get_url", lambda *_: "")
    read(bare_work)
    assert direct_reads.pop().startswith(blamed)


def test_viewers_with_the_same_rights_are_equal_whatever_their_names():
    assert len({Viewer(READER.scopes, name="ann"), Viewer(READER.scopes, name="bob"), READER}) == 1
    assert Viewer(READER.scopes, source_id=1) != READER

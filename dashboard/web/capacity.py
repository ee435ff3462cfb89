"""Serves the Capacity page, and the replays that it and the form of a limit ask for."""

import time

from django import forms
from django.http import Http404, QueryDict
from django.urls import path

from dashboard.common.ids import LARGEST_ID
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import Source
from dashboard.limits.models import Limit
from dashboard.limits.queries import get_limit
from dashboard.web.nodes import meter
from dashboard.web.pages import Context, PageRequest, live_page
from dashboard.web.replays import cleaned, replay_view, source_with_id
from dashboard.web.time_window import PRESETS, TimeWindowForm
from dashboard.whatif.queries import pool_capacities
from dashboard.whatif.questions import LARGEST_NODE, MOST_ADDED_NODES, AddedNodes, Question, Unanswerable, window_of


class AddedNodesForm(forms.Form):
    target = forms.CharField(label="Pool", strip=False)  # This is a source's id, a colon and a pool's name.
    count = forms.IntegerField(label="Nodes", min_value=-MOST_ADDED_NODES, max_value=MOST_ADDED_NODES)
    cpu = forms.IntegerField(label="CPU", min_value=1, max_value=LARGEST_NODE, required=False)
    memory = forms.IntegerField(label="Memory", min_value=1, max_value=LARGEST_NODE, required=False)


class ReplayWindowForm(TimeWindowForm):
    """The last week is the default, and has that button already."""

    presets = {since: label for since, label in PRESETS.items() if since != "now-7d"}


class SavedLimitForm(forms.Form):
    saved = forms.IntegerField(min_value=0, max_value=LARGEST_ID, required=False)


class ProposedLimitForm(forms.ModelForm[Limit]):
    class Meta:
        model = Limit
        fields = ["kind", "per", "max", "mode", "order", "pool", "node", "namespace", "job", "start_timeout"]


@live_page("capacity", "ledger", filters=("source",))
def capacity(request: PageRequest) -> Context:
    pools = []
    for pool in pool_capacities(request.viewer, request.chosen_sources):
        scale = pool.source.dialect.scale
        sizes = (
            ("CPU", scale.cpu_unit, pool.reserved.cpu, pool.cpu),
            ("Memory", scale.memory_unit, pool.reserved.memory, pool.memory),
        )
        pools.append((pool, f"{pool.source.pk}:{pool.name}", [meter(*size) for size in sizes if size[-1]]))
    now = max((source.now for source in request.chosen_sources), default=time.time())
    sources = [pool.source for pool, _, _ in pools]
    return {
        "pools": pools,
        "time_window": ReplayWindowForm(request.query, now),
        "cpu_unit": unit_of(sources, "cpu_unit"),
        "memory_unit": unit_of(sources, "memory_unit"),
    }


def unit_of(sources: list[Source], name: str) -> str:
    """Names the unit of a field that serves all these sources, as in `MHz (millicores on Kubernetes)`."""
    by_unit = {getattr(source.dialect.scale, name): source.connector.label for source in sources}
    first, *others = sorted(by_unit) or [""]
    return " ".join([first, *(f"({unit} on {by_unit[unit]})" for unit in others)])


def about_nodes(viewer: Viewer, posted: QueryDict) -> Question:
    asked = cleaned(AddedNodesForm(posted))
    pk, _, pool = asked["target"].partition(":")
    source = source_with_id(viewer, pk)
    window = cleaned(TimeWindowForm(posted, source.now))
    nodes = AddedNodes(pool, asked["count"], asked["cpu"], asked["memory"])
    return Question(
        viewer, source, *window_of(source, window["since"], window["until"]), nodes=nodes, pool=pool or None
    )


def about_limit(viewer: Viewer, posted: QueryDict) -> Question:
    if (pk := cleaned(SavedLimitForm(posted))["saved"]) is None:
        limit = Limit(source=source_with_id(viewer, posted.get("source", "")))
    else:
        try:
            limit = get_limit(viewer, pk)
        except Http404:
            raise Unanswerable("saved", "This limit has been deleted.") from None
    cleaned(ProposedLimitForm(posted, instance=limit))  # This also sets the limit's fields.
    return Question(viewer, limit.source, *window_of(limit.source, None, None), limit=limit)


urlpatterns = [
    path("capacity/", capacity, name="capacity"),
    path("capacity/replay/", replay_view(about_nodes), name="replay-nodes"),
    path("limits/replay/", replay_view(about_limit), name="replay-limit"),
]

"""Lists what changed during a window: jobs, bursts of work, nodes, limits, and times when a source was stale."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from django.db.models import Q

from dashboard.delays.selection import Selection
from dashboard.explain.units import cpu_of
from dashboard.facts import GONE, READY, NodeSetup
from dashboard.history.periods import Period
from dashboard.history.reserved import room_in
from dashboard.history.waiting import WaitingFigures
from dashboard.ledger import node_history
from dashboard.ledger.changes import silent_since
from dashboard.ledger.models import NodeChange, NodeRecord, Source, SourceChange
from dashboard.limits.models import Change
from dashboard.wording import counted, duration, listed

TOGETHER = 60  # Changes of one kind belong together if at most this many seconds lie between them.
MOST_APART = 10  # More changes than this that belong together are listed as one.
SMALLEST_BURST, TIMES_USUAL = 10, 3
STATES = {
    READY: "became ready",
    GONE: "left",
    "down": "went down",
    "draining": "began to drain",
    "restarted": "restarted",
}
LIMIT_EDITS = ("added", "changed", "removed")


class PastChange(NamedTuple):
    time: float
    kind: str
    text: str
    until: float | None = None


class NamedChange(NamedTuple):
    time: float
    name: str
    verb: str  # Changes with the same verb can be listed as one.
    predicate: str


def changes_in(selection: Selection, period: Period, waiting: WaitingFigures) -> list[PastChange]:
    found = []
    for source in selection.sources:
        changes = [
            *merged("job", job_changes(selection, source, period)),
            *merged("node", node_changes(selection, source, period)),
            *bursts(source, period, waiting),
            *limit_changes(selection, source, period),
        ]
        suffix = f" ({source.name})" if len(selection.sources) > 1 else ""
        found += [change._replace(text=f"{change.text}{suffix}.") for change in changes]
        found += silences(source, period)
    return sorted(found, key=lambda change: (change.time, change.text))


def merged(noun: str, changes: Iterable[NamedChange]) -> Iterator[PastChange]:
    runs: defaultdict[str, list[list[NamedChange]]] = defaultdict(list)
    for change in sorted(changes):
        if not (alike := runs[change.verb]) or change.time - alike[-1][-1].time > TOGETHER:
            alike.append([])
        alike[-1].append(change)
    for verb, alike in runs.items():
        for run in alike:
            if len(run) <= MOST_APART:
                yield from (PastChange(c.time, noun, f"{noun.capitalize()} {c.name} {c.predicate}") for c in run)
            else:
                names, span = (
                    dict.fromkeys(change.name for change in run),
                    duration(ceil(run[-1].time - run[0].time) or 1),
                )
                yield PastChange(
                    run[0].time, noun, f"{counted(len(names), noun)} {verb} within {span}: {listed(names)}"
                )


def job_changes(selection: Selection, source: Source, period: Period) -> Iterator[NamedChange]:
    rows = SourceChange.objects.filter(source=source, time__gte=period.since, time__lt=period.until).exclude(job="")
    rows = rows.filter(**{name: value for name in ("namespace", "job") if (value := getattr(selection, name))})
    for time, namespace, job, text in selection.viewer.visible(rows).values_list("time", "namespace", "job", "text"):
        yield NamedChange(time, job if namespace == "default" else f"{job} in {namespace}", "changed", text)


def node_changes(selection: Selection, source: Source, period: Period) -> Iterator[NamedChange]:
    since, until = period
    nodes = selection.viewer.shared(NodeRecord.objects.filter(source=source))
    nodes = nodes.filter(name=selection.node) if selection.node else nodes

    def in_pool(earlier_json: str | None, present: str, time: float) -> bool:
        return selection.pool in ("", node_history.pool_at(node_history.setups_in(earlier_json), present, time))

    states = NodeChange.objects.filter(node__in=nodes, time__gte=since, time__lt=until)
    for time, state, name, earlier_json, pool in states.values_list(
        "time", "state", "node__name", "node__earlier_json", "node__pool"
    ):
        if in_pool(earlier_json, pool, time):
            verb = STATES.get(state, f"became {state}")
            yield NamedChange(time, name, verb, verb)
    joined = nodes.filter(first_seen_at__gte=max(since, node_history.joined_after(source.pk)), first_seen_at__lt=until)
    for first, name, earlier_json, pool in joined.values_list("first_seen_at", "name", "earlier_json", "pool"):
        if first and in_pool(earlier_json, pool, first):
            yield NamedChange(first, name, "joined", "joined")
    for node in nodes.filter(earlier_json__isnull=False):
        room = room_in(node.shape_json)
        setups = [*node_history.setups_in(node.earlier_json), NodeSetup(until, node.pool, cpu_of(room), room.memory)]
        for old, new in pairwise(setups):
            if since <= old.until < until and selection.pool in ("", old.pool, new.pool):
                if old.pool and old.pool != new.pool:
                    yield NamedChange(
                        old.until, node.name, "moved", f"moved from pool {old.pool} to {new.pool or 'none'}"
                    )
                if old.memory and (old.cpu, old.memory) != (new.cpu, new.memory):
                    scale = source.dialect.scale
                    size = f"{new.cpu:,} {scale.cpu_unit} and {new.memory:,} {scale.memory_unit}"
                    yield NamedChange(old.until, node.name, "changed size", f"changed size to {size}")


def bursts(source: Source, period: Period, waiting: WaitingFigures) -> Iterator[PastChange]:
    """Finds the minutes in which many works of one job arrived, and far more than in its median minute."""
    minutes = ceil(period.length / TOGETHER)
    for (source_id, namespace, job), works in waiting.arrivals.items():
        if source_id != source.pk or len(works) < SMALLEST_BURST:
            continue
        times = sorted(works.values())
        rates = sorted(Counter((time - period.since) // TOGETHER for time in times).values(), reverse=True)
        usual = rates[minutes // 2] if minutes >= 3 and minutes // 2 < len(rates) else 0
        runs: list[list[int]] = []
        for first, time in enumerate(times):
            if (end := bisect_right(times, time + TOGETHER)) - first >= max(SMALLEST_BURST, TIMES_USUAL * usual):
                if runs and first < runs[-1][1]:
                    runs[-1][1] = end
                else:
                    runs.append([first, end])
        name = job if namespace == "default" else f"{job} in {namespace}"
        for first, end in runs:
            span = duration(ceil(times[end - 1] - times[first]) or 1)
            yield PastChange(times[first], "burst", f"{end - first:,} runs of {name} arrived within {span}")


def limit_changes(selection: Selection, source: Source, period: Period) -> Iterator[PastChange]:
    edits = Q(*(Q(text__startswith=f"{verb} the limit ") for verb in LIMIT_EDITS), _connector=Q.OR)
    rows = Change.objects.filter(edits, source=source, time__gte=period.since, time__lt=period.until)
    for time, author, text in rows.values_list("time", "author", "text"):
        # A limit may name another team's namespace or job.
        hidden = f"An operator {text.partition(' ')[0]} a limit"
        yield PastChange(time, "limit", hidden if selection.viewer.restricted else f"{author or 'An operator'} {text}")


def silences(source: Source, period: Period) -> Iterator[PastChange]:
    stored = SourceChange.objects.filter(source=source, until__gt=period.since).values_list("time", "until")
    spans = [(start, end or start, "was") for start, end in stored]
    if (since := silent_since(source)) is not None:
        spans.append((since, source.now, "has been"))
    for start, end, verb in spans:
        if start < period.until:
            text = f"{source.name} {verb} stale for {duration(end - start)}, so figures for that time may be wrong."
            yield PastChange(max(start, period.since), "stale", text, min(end, period.until))

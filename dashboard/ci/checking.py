"""Says whether a job would start now. Nothing of the job is stored or logged."""

from functools import lru_cache, partial
from typing import NamedTuple

import msgspec

from dashboard import facts
from dashboard.ci.placement import GroupFit, fit_job
from dashboard.common.viewer import Viewer
from dashboard.estimates.new_work import StartingCopies, estimate_for_new_work
from dashboard.explain.fit import PlacedAllocation
from dashboard.explain.others import name_others
from dashboard.explain.table import NodeTable
from dashboard.facts import Reason, Verdict, WorkKey
from dashboard.ledger import autoscaling, verdicts
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WaitRecord
from dashboard.ledger.models.waits import StartEstimate
from dashboard.ledger.queries.sources import all_sources
from dashboard.ledger.spreads import machine_of
from dashboard.limits.held_room import HeldRoom
from dashboard.sources.base import GroupRequest, InvalidJob, JobRequest, JobText, SourceError
from dashboard.wording import counted, listed

MOST_ESTIMATES = 10


class NamespaceNotGranted(InvalidJob):
    pass


class GroupCheck(NamedTuple):
    work: WorkKey
    copies: int
    starting_now: int
    reason: Reason | None
    verdict: Verdict
    summary: str
    advice: str
    notes: list[str]
    evidence: tuple[facts.Evidence, ...] = ()
    estimate: StartEstimate | None = None

    @property
    def name(self) -> str:
        return self.work.name


class JobCheck(NamedTuple):
    source: Source
    namespace: str
    job: str
    results: list[GroupCheck]

    @property
    def several_jobs(self) -> bool:
        return any(result.work.job != self.job for result in self.results)


def checkable_sources(viewer: Viewer) -> list[Source]:
    return [source for source in all_sources(viewer) if source.connector.read_job and not source.deleting]


def chosen_source(viewer: Viewer, name: str, text: str) -> Source:
    sources = checkable_sources(viewer)
    suited = [source for source in sources if source.connector.recognises_job(text)] or sources
    real = [source for source in suited if not source.connector.simulated]
    chosen = [source for source in sources if source.name == name] if name else real or suited
    if len(chosen) == 1:
        return chosen[0]
    choices = (
        f"Choose {listed([s.name for s in sources], 10, 'or')}."
        if sources
        else "It takes a Nomad or Kubernetes source."
    )
    problem = f"No source named {name} can check a job." if name else "No source is named."
    raise InvalidJob(f"{problem} {choices}")


def check_job(viewer: Viewer, source_name: str, text: JobText) -> JobCheck:
    """Raises `InvalidJob` for a mistake in the request, and `SourceError` if the answer is not known at present."""
    source = chosen_source(viewer, source_name, text.content)
    if source.stale:
        raise SourceError(f"{source.name} is {source.state}, so its nodes are not known. {source.detail}".strip())
    assert source.connector.read_job
    job = source.connector.read_job(source.settings, text)
    works = list(map(job.work_of, job.groups))
    # Otherwise the room that the present version gives up would reveal another team's job of that name.
    for namespace in {job.namespace, *(work.namespace for work in works)}:
        if not viewer.sees(source.pk, namespace):
            raise NamespaceNotGranted(f"You may not see the namespace {namespace}.")
    fits = fit_job(job, table_of(source), source.now)
    groups = [(work, group, fits[work]) for work, group in zip(works, job.groups, strict=True)]
    starting = [starting_copies(work, group, found) for work, group, found in groups if found.placed]
    results = [with_admission(describe(viewer, source, job, group, found), group) for _, group, found in groups]
    # Each estimate is a simulation of the pool, so a job of many waiting groups gets only a few.
    queued = [n for n, each in enumerate(results) if (each.reason, each.verdict) == (Reason.CAPACITY, Verdict.CLEARS)]
    for number in queued[:MOST_ESTIMATES]:
        diagnosis = fits[works[number]].diagnosis
        if diagnosis and diagnosis.explanation.verdict is Verdict.CLEARS:
            estimate = estimate_for_new_work(viewer, source, works[number], diagnosis.need, starting)
            results[number] = results[number]._replace(estimate=estimate)
    return JobCheck(source, job.namespace, job.job, results)


def starting_copies(work: WorkKey, group: GroupRequest, found: GroupFit) -> StartingCopies:
    replaced = min(found.placed, found.replaced) if found.diagnosis else found.replaced
    return StartingCopies(work, group.need, found.placed, replaced, endless=group.kind == facts.SERVICE)


def with_admission(result: GroupCheck, group: GroupRequest) -> GroupCheck:
    """Answers with what keeps copies from the scheduler, unless that clears and the scheduler's obstacle does not."""
    if not group.admission:
        return result
    admitted, why = group.admission
    copies = result.copies if group.per_node else group.copies
    result = result._replace(copies=copies, starting_now=min(result.starting_now, admitted))
    if result.verdict is Verdict.NEEDS_ACTION and why.verdict is not Verdict.NEEDS_ACTION:
        return result._replace(notes=[*result.notes, why.summary])
    notes = [*result.notes, f"After that it would still wait. {result.summary}"] if result.reason else result.notes
    return GroupCheck(result.work, copies, result.starting_now, why.reason, why.verdict, why.summary, why.advice, notes)


def table_of(source: Source) -> NodeTable:
    nodes = NodeRecord.objects.filter(source=source, stated_at__isnull=False).exclude(state=facts.GONE)
    table = NodeTable(source.dialect, map(machine_of, nodes))
    claim_of = lru_cache(maxsize=4096)(partial(msgspec.json.decode, type=facts.Claim))
    unfinished = AllocationRecord.objects.filter(source=source, ended_at=None).order_by("placed_at", "id")
    columns = "node__key", "key", "claim_json", "waiting_json", "wanted_at", "work__parent"
    for node, key, claim, waiting, wanted_at, parent, *work in unfinished.values_list(
        *columns, "work__namespace", "work__job", "work__name"
    ).iterator(5000):
        if node in table.rows:
            why = msgspec.json.decode(waiting, type=facts.Explanation) if waiting else None
            stuck = (why.reason, why.verdict) if why and why.verdict is not Verdict.CLEARS else None
            held = claim_of(claim)
            stopping = held.leaving and not held.overdue
            table.add(node, key, PlacedAllocation(WorkKey(*work), held, stopping, parent, wanted_at, stuck))
    return table


def describe(viewer: Viewer, source: Source, job: JobRequest, group: GroupRequest, found: GroupFit) -> GroupCheck:
    work, notes = job.work_of(group), [*notes_on(source, job, group, found), *group.notes]
    if not found.diagnosis:
        copies = "its copy" if found.wanted == 1 else f"its {found.wanted:,} copies"
        summary = f"There is room for {copies}." if found.wanted else "It asks for no copies."
        return GroupCheck(work, found.wanted, found.placed, None, Verdict.CLEARS, summary, "", notes)
    why = found.diagnosis.explanation
    summary = name_others(why.summary, why.others, work, partial(viewer.sees, source.pk))
    verdict, advice = with_autoscaler(source, found.diagnosis, found.wanted - found.placed)
    for sentence in filter(None, found.partial_advice if found.change else ()):
        advice = advice.replace(f" {sentence}", "")
    advice = f"{advice} {found.change}".strip()
    return GroupCheck(work, found.wanted, found.placed, why.reason, verdict, summary, advice, notes, why.evidence)


def with_autoscaler(source: Source, diagnosis: facts.Diagnosis, copies: int) -> tuple[Verdict, str]:
    """Returns the verdict and advice that a wait with this diagnosis would get if it began now."""
    why, pool = diagnosis.explanation, diagnosis.need.pool or "all"
    wait = WaitRecord(since=source.now, pool=pool, advice=why.advice)
    node_within = autoscaling.pools_of(source).get(pool) if diagnosis.relievable else None
    if (
        node_within
        and why.verdict is not Verdict.CLEARS
        and 0 < copies == HeldRoom(source).take(diagnosis.need, copies)
    ):
        node_within = None  # It lacks only room that work at the gate reserves, for which no node is asked.
    verdicts.set_verdict(wait, why.verdict, node_within, wait.since)
    return Verdict(wait.verdict), autoscaling.advice_for(wait)


def notes_on(source: Source, job: JobRequest, group: GroupRequest, found: GroupFit) -> list[str]:
    """Returns what the answer assumes, and what it leaves out."""
    present = counted(found.replaced, "present copy", "present copies")
    notes = {
        f"{found.placed:,} of its {found.wanted:,} copies would start now.": found.diagnosis
        and found.placed
        and not group.admission,
        f"It counts as a change that replaces its {present}, whose room it may use.": found.replaced,
        job.canary_note: found.canary_waits,
        f"It would evict work of a lower priority on {counted(found.evicts_on, 'node')}.": found.evicts_on,
        "This is for one launch or dispatch of it.": job.launches_others,
        "Once placed, it may still wait at whywait's gate.": group.gated,
        "whywait does not track volume claims or device attributes, so it may fit fewer nodes.": group.need.inferred
        and not group.need.unchecked,
        f"{source.name} is an imported picture, and not the cluster as it is now.": source.frozen_at is not None,
        source.detail: source.detail and not source.connector.simulated,
    }
    return [note for note, applies in notes.items() if applies]

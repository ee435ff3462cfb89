"""Lets a wait that a new node would relieve clear for a while, if an operator has marked its pool as autoscaled."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
from django.db.models import Q

from dashboard.common.viewer import Viewer
from dashboard.facts import RELIEVABLE, Verdict
from dashboard.ledger import verdicts
from dashboard.ledger.models import AutoscaledPool, DiagnosisRecord, Source, WaitRecord
from dashboard.wording import clock_time, duration


class RelievableFlag(msgspec.Struct, gc=False):
    """Decodes only the field of a stored diagnosis that says whether another node would help."""

    relievable: bool = False


def all_pools(viewer: Viewer) -> list[AutoscaledPool]:
    return list(viewer.shared(AutoscaledPool.objects.filter(source__deleting=False)).select_related("source"))


def save_pool(pool: AutoscaledPool) -> None:
    """Validates and saves a pool. The caller calls `apply_settings` after its transaction."""
    pool.validate_constraints()
    pool.save()


def delete_pool(pool: AutoscaledPool) -> None:
    """Deletes a pool. The caller calls `apply_settings` after its transaction."""
    pool.delete()


def pools_of(source: Source) -> dict[str, int]:
    """Returns the seconds within which each autoscaled pool should gain a node."""
    return dict(AutoscaledPool.objects.filter(source=source).values_list("pool", "node_within"))


def apply_to(source: Source, rows: Iterable[WaitRecord]) -> None:
    """Sets the verdicts of those of the waits that are open and unplaced. The caller saves them."""
    waits = [wait for wait in rows if wait.ended_at is None and not wait.derived and is_affected(wait)]
    if not waits:
        return
    within = pools_of(source)
    relievable = relievable_diagnoses(source, [wait for wait in waits if wait.pool in within])
    for wait in waits:
        helped = wait.diagnosis_key in relievable if wait.diagnosis_key else wait.reason in RELIEVABLE
        node_within = within.get(wait.pool) if helped and wait.node_id is None else None
        verdicts.set_verdict(wait, Verdict(wait.own_verdict or wait.verdict), node_within, source.now)


def is_affected(wait: WaitRecord) -> bool:
    return wait.verdict != Verdict.CLEARS or wait.node_expected_by is not None


def relievable_diagnoses(source: Source, waits: Sequence[WaitRecord]) -> set[str]:
    keys = {wait.diagnosis_key for wait in waits} - {""}
    stored = DiagnosisRecord.objects.filter(source=source, key__in=keys).values_list("key", "fact_json")
    return {key for key, fact in stored if msgspec.json.decode(fact, type=RelievableFlag).relievable}


def apply_settings(source: Source) -> None:
    """Applies a change of a source's autoscaled pools to the waits that are open already."""
    waits = WaitRecord.objects.filter(source=source, ended_at=None, derived=False)
    affected = waits.filter(Q(pool__in=pools_of(source)) | Q(node_expected_by__isnull=False))
    verdicts.restate(source, list(affected.values_list("id", flat=True)), partial(apply_to, source))


def expire() -> None:
    """Gives their own verdicts back to the waits for which an autoscaler's time has run out."""
    for source in Source.objects.filter(pk__in=AutoscaledPool.objects.values("source"), deleting=False):
        waits = WaitRecord.objects.filter(source=source, ended_at=None, derived=False).exclude(own_verdict="")
        due = waits.filter(node_expected_by__lte=source.now).values_list("id", flat=True)
        with suppress(Source.DoesNotExist):
            verdicts.restate(source, list(due), partial(apply_to, source))


def advice_for(wait: WaitRecord) -> str:
    """Returns an open wait's advice with what the autoscaler is expected to do, or has failed to do."""
    if wait.node_expected_by is None:
        return wait.advice
    within = duration(round(wait.node_expected_by - wait.since))
    if wait.own_verdict:
        return (
            f"Pool {wait.pool} is autoscaled, so it clears when a new node joins, which should be within {within}: "
            f"by {clock_time(wait.node_expected_by)}. Without one: {wait.advice}"
        )
    return (
        f"Pool {wait.pool} is autoscaled, but no new node took it within {within}: check the autoscaler. {wait.advice}"
    )

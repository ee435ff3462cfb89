"""Passes the verdict of a stuck line at the gate on to the unplaced work that waits for the room which it reserves.

To a connector, held batch work is running, and so will end by itself. Nor can it know that an autoscaler is asked for
no node on account of that room.
"""

from contextlib import suppress
from functools import partial

from django.db.models import Q

from dashboard.explain.assessment import NEAREST
from dashboard.explain.checks import Matcher
from dashboard.explain.outlook import outlook_of
from dashboard.explain.table import NodeTable
from dashboard.facts import Diagnosis, Reason, Verdict
from dashboard.ledger import autoscaling, verdicts
from dashboard.ledger.models import DiagnosisRecord, NodeRecord, Source, Tally, WaitRecord
from dashboard.ledger.spreads import machine_of
from dashboard.ledger.timeline import RANKS
from dashboard.ledger.wait_details import placed_allocation_of, placed_on
from dashboard.limits.held_room import ABOUT_ROOM, HeldRoom, changed_by_the_line, expect_no_node, places_first

SAYS_CLEARS = Q(fact_json__contains=f'"verdict":"{Verdict.CLEARS}"')
RELIEVABLE = Q(fact_json__contains='"relievable":true')


def verdicts_behind(room: HeldRoom) -> dict[str, Verdict]:
    """Returns a verdict for each diagnosis that says `clears` only because it expects the stuck work to end."""
    if not room.stuck:
        return {}
    stuck = {
        c.allocation: room.stuck[c.work, c.node] for held in room.copies.values() for c in held if room.is_stuck(c)
    }
    keys = Tally.objects.filter(source=room.source, reason__in=ABOUT_ROOM).values("diagnosis_key")
    diagnoses = [row.fact for row in DiagnosisRecord.objects.filter(source=room.source, key__in=keys)] if stuck else []
    behind = [
        diagnosis
        for diagnosis in diagnoses
        if diagnosis.explanation.verdict is Verdict.CLEARS and any(map(room.is_stuck, room.in_the_way(diagnosis.need)))
    ]
    if not behind:
        return {}
    nearest = Q(source=room.source, key__in={key for diagnosis in behind for key in diagnosis.nearest})
    machines = {n.pk: machine_of(n) for n in NodeRecord.objects.filter(nearest | Q(pk__in=room.line.values("node")))}
    for row in placed_on(room.source.pk, machines, None):
        placed = placed_allocation_of(row)
        machines[row.node_id].add(
            row.key, placed._replace(stuck=(Reason.LIMIT, stuck[row.key])) if row.key in stuck else placed
        )
    table = NodeTable(room.source.dialect, machines.values())
    found = {diagnosis.key: verdict_on(table, diagnosis) for diagnosis in behind}
    return {key: verdict for key, verdict in found.items() if verdict is not Verdict.CLEARS}


def verdict_on(table: NodeTable, diagnosis: Diagnosis) -> Verdict:
    verdict = outlook_of(Matcher(diagnosis.need, table)).verdict
    # Only the nearest nodes are read. If there are more, work that ends on one of those might make room.
    all_read = 0 < len(diagnosis.nearest) < NEAREST
    return verdict if all_read or verdict is Verdict.CLEARS else Verdict.UNKNOWN


def review(source: Source) -> None:
    behind = verdicts_behind(HeldRoom(source))

    def change(rows: list[WaitRecord]) -> None:
        for wait in rows:
            if changed_by_the_line(wait) or (wait.verdict, wait.own_verdict) == (Verdict.CLEARS, ""):
                verdict = behind.get(wait.diagnosis_key, Verdict.CLEARS)
                wait.verdict, wait.rank = verdict.value, RANKS[verdict]
                wait.own_verdict = "" if verdict is Verdict.CLEARS else Verdict.CLEARS.value

    waits = WaitRecord.objects.filter(source=source, ended_at=None, derived=False, reason__in=ABOUT_ROOM)
    # The totals say whether any wait is left to restore, which spares reading a long queue.
    worse = Tally.objects.filter(source=source, reason__in=ABOUT_ROOM).exclude(verdict=Verdict.CLEARS)
    overruled = DiagnosisRecord.objects.filter(SAYS_CLEARS, source=source, key__in=worse.values("diagnosis_key"))
    if behind or overruled.exists():
        marked = Q(own_verdict=Verdict.CLEARS)
        to_mark = Q(diagnosis_key__in=behind, verdict=Verdict.CLEARS, own_verdict="")
        rows = waits.filter(marked | to_mark).values_list("id", "diagnosis_key", "verdict")
        changing = [pk for pk, key, verdict in rows if verdict != behind.get(key, Verdict.CLEARS)]
        verdicts.restate(source, changing, change)


def review_autoscaled(source: Source) -> None:
    """Makes a wait in an autoscaled pool expect a new node only while it counts as demand."""
    if not (pools := autoscaling.pools_of(source)):
        return
    alike = {"source": source, "reason__in": ABOUT_ROOM, "pool__in": pools}
    keys = Tally.objects.filter(**alike).values("diagnosis_key")
    hoping = DiagnosisRecord.objects.filter(RELIEVABLE, ~SAYS_CLEARS, source=source, key__in=keys)
    if not hoping.exists():
        return
    unwanted = HeldRoom(source).wanting_no_node()
    waits = WaitRecord.objects.filter(**alike, ended_at=None, derived=False, diagnosis_key__in=hoping.values("key"))
    waits = waits if unwanted else waits.filter(node_expected_by=None)
    dropped, restored = [], []
    for pk, expected, *key in waits.values_list("id", "node_expected_by", "pool", "reason", "diagnosis_key"):
        if expected and tuple(key) in unwanted:
            dropped.append(pk)
        elif not expected and tuple(key) not in unwanted:
            restored.append(pk)

    def drop(rows: list[WaitRecord]) -> None:
        for wait in rows:
            expect_no_node(wait)

    verdicts.restate(source, dropped, drop)
    verdicts.restate(source, restored, partial(autoscaling.apply_to, source))


def review_all() -> None:
    for source in Source.objects.filter(pk__in=Tally.objects.filter(reason__in=ABOUT_ROOM).values("source")):
        if places_first(source):
            with suppress(Source.DoesNotExist):
                review(source)
                review_autoscaled(source)

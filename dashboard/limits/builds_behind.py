"""Passes the verdict of a build that is stuck at the gate on to the builds that wait for it to end.

A connector cannot do this, because to its scheduler a build at the gate is simply running.
"""

from contextlib import suppress

import msgspec

from dashboard.facts import Reason, Verdict, WorkKey
from dashboard.ledger import verdicts
from dashboard.ledger.models import Source, Tally, WaitRecord
from dashboard.ledger.timeline import RANKS

NOTE = "The build in its way is stuck at whywait's gate: see that build's wait. "


def review(source: Source) -> None:
    waits = WaitRecord.objects.filter(source=source, ended_at=None)
    gated = waits.filter(reason=Reason.LIMIT).exclude(verdict=Verdict.CLEARS)
    columns = "work__namespace", "work__job", "work__name", "verdict"
    stuck = {WorkKey(*work): Verdict(verdict) for *work, verdict in gated.values_list(*columns)}

    def verdict_behind(holders_json: str, own: Verdict) -> Verdict:
        """The end of any one holder is enough, so the most hopeful of them decides."""
        holders = msgspec.json.decode(holders_json, type=list[WorkKey])
        best = max((stuck.get(holder, Verdict.CLEARS) for holder in holders), key=RANKS.__getitem__, default=own)
        return min(best, own, key=RANKS.__getitem__)

    def change(rows: list[WaitRecord]) -> None:
        for wait in rows:
            own = Verdict(wait.own_verdict or wait.verdict)
            verdict = verdict_behind(wait.holders_json, own)
            wait.verdict, wait.rank = verdict.value, RANKS[verdict]
            wait.own_verdict = "" if verdict is own else own.value
            wait.advice = (NOTE if wait.own_verdict else "") + wait.advice.removeprefix(NOTE)

    behind = waits.filter(reason=Reason.MAX_IN_FLIGHT)
    marked = behind if stuck else behind.filter(advice__startswith=NOTE)
    changing = [
        pk
        for pk, holders, verdict, own, advice in marked.values_list(
            "id", "holders_json", "verdict", "own_verdict", "advice"
        )
        if verdict != verdict_behind(holders, Verdict(own or verdict)) or advice.startswith(NOTE) != bool(own)
    ]
    verdicts.restate(source, changing, change)


def review_all() -> None:
    for source in Source.objects.filter(pk__in=Tally.objects.filter(reason=Reason.MAX_IN_FLIGHT).values("source")):
        if not source.pushed:  # A sender names no holders.
            with suppress(Source.DoesNotExist):
                review(source)

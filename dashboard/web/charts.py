"""Prepares the data that `figures.js` draws, and the same figures as tables to download."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dashboard.common.moments import rfc3339
from dashboard.delays.models import CROWD_CLASSES
from dashboard.ledger.bulk import encoded
from dashboard.web.formats import reason_label
from dashboard.wording import hours

if TYPE_CHECKING:
    from dashboard.delays.percentiles import Summary

MOST_BARS = 8
SUMMARY_COLUMNS = ["count", "p50", "p95", "p99", "max"]
CROWD_LABELS = [
    *(
        f"{most}" if most == fewer + 1 else f"{fewer + 1}-{most}"
        for fewer, most in zip((0, *CROWD_CLASSES), CROWD_CLASSES, strict=False)
    ),
    f"{CROWD_CLASSES[-1] + 1}+",
]
Clock = dict[str, Any]  # This has `times`, `step` and whatever else all charts over the same time share.


class Chart(NamedTuple):
    kind: str
    data: dict[str, Any]
    header: list[str]
    rows: Iterable[Sequence[Any]]  # These are read only for a download.

    @property
    def encoded(self) -> str:
        return encoded(self.data)


def over_time(kind: str, clock: Clock, data: dict[str, Any], columns: Mapping[str, Sequence[Any]]) -> Chart:
    return Chart(
        kind, clock | data, ["time", *columns], zip(map(rfc3339, clock["times"]), *columns.values(), strict=False)
    )


def series(summaries: "Sequence[Summary]") -> dict[str, list[Any]]:
    return {name: [getattr(summary, name) for summary in summaries] for name in ("size", "p50", "p95", "p99")}


def percentiles(clock: Clock, steps: "list[Summary]") -> Chart:
    columns = dict(zip(SUMMARY_COLUMNS, zip(*steps, strict=True), strict=False))
    return over_time("percentiles", clock, series(steps), columns)


def depth(clock: Clock, means: dict[str, list[float]], peaks: list[float] | None = None) -> Chart:
    copies = {reason: [round(mean, 3) for mean in steps] for reason, steps in means.items()}
    reasons = [{"reason": reason, "label": reason_label(reason), "copies": steps} for reason, steps in copies.items()]
    return over_time("depth", clock, {"reasons": reasons, "peaks": peaks}, copies | ({"peak": peaks} if peaks else {}))


def crowding(crowds: "list[tuple[str, Summary]]") -> Chart:
    data = {"labels": [label for label, _ in crowds], **series([summary for _, summary in crowds])}
    return Chart("crowding", data, ["starting_at_once", *SUMMARY_COLUMNS], ((label, *each) for label, each in crowds))


def label_of(grouping: str, name: str) -> str:
    return reason_label(name) if grouping == "reason" else name or f"no {grouping}"


def ranking(grouping: str, rows: Sequence[tuple[str, float]]) -> Chart:
    names, seconds = [name for name, _ in rows[:MOST_BARS]], [lost for _, lost in rows[:MOST_BARS]]
    data = {
        "labels": [label_of(grouping, name) for name in names],
        "seconds": seconds,
        "texts": list(map(hours, seconds)),
    }
    return Chart("ranking", data | ({"reasons": names} if grouping == "reason" else {}), [grouping, "seconds"], rows)

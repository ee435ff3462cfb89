"""Estimates the start of work that has not been submitted."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from dashboard.common.viewer import Viewer
from dashboard.estimates import making, scoring
from dashboard.estimates.forecasts import Forecast
from dashboard.estimates.models import ForecastRecord
from dashboard.estimates.queues import OpenQueue, QueueKey
from dashboard.estimates.scenes import capacity
from dashboard.facts import GONE, Need, Reason, WorkKey
from dashboard.forecast.methods import Estimator
from dashboard.forecast.scene import JobKey, Scene
from dashboard.ledger.models import NodeRecord, Source
from dashboard.ledger.models.waits import StartEstimate

NEWCOMER = 0  # No stored wait has this id.


class StartingCopies(NamedTuple):
    """Describes copies of the same submission that would start at once, and so take room first."""

    work: WorkKey
    need: Need
    copies: int
    replaced: int  # They take the place of this many running copies of that work.
    endless: bool


def estimate_for_new_work(
    viewer: Viewer, source: Source, work: WorkKey, need: Need, starting: Sequence[StartingCopies] = ()
) -> StartEstimate | None:
    """Estimates when the first copy that would wait for capacity would be placed, if the work were submitted now."""
    if source.stale or not viewer.sees_source(source.pk):
        return None
    has_nodes = NodeRecord.objects.filter(source=source, pool=need.pool).exclude(state=GONE).exists()
    queue = OpenQueue(source, QueueKey(source.pk, Reason.CAPACITY, need.pool if has_nodes else ""), [need.pool])
    now = source.now
    newcomers = [
        capacity.PendingWork(-1, JobKey(*work), need, now, now, copies, endless=endless, has_room=True)
        for work, need, copies, _, endless in starting
    ]
    read = capacity.read(queue, now, [*newcomers, capacity.PendingWork(NEWCOMER, JobKey(*work), need, now, now, 1)])
    row = read.wait_ids.index(NEWCOMER)
    stored = ForecastRecord.objects.filter(**queue.key._asdict()).first() or ForecastRecord()
    last = msgspec.json.decode(stored.forecast_json, type=Forecast)
    if last.segments and row == len(read.wait_ids) - 1:
        entry = last.entry_for(2**63, need.priority or 0)
    else:
        rehearsal = msgspec.json.decode(stored.rehearsal_json, type=making.Rehearsal)
        trials = making.trials_from(scoring.trials_of(scoring.latest_samples(queue.key), now), rehearsal)
        estimator = Estimator(without_replaced(read.scene, starting))
        entry = making.entry_of(estimator.best(trials, read.methods)[row], read.ahead[row], read, estimator)
    return Forecast(now, scored=last.scored, within_p90=last.within_p90).estimate(entry, now) if entry else None


def without_replaced(scene: Scene, starting: Sequence[StartingCopies]) -> Scene:
    stints = sorted(scene.stints, key=lambda stint: stint.began_at)
    for each in starting:
        present = [stint for stint in stints if stint.ended_at is None and stint.job == JobKey(*each.work)]
        for stint in present[: each.replaced]:
            stints.remove(stint)
    return scene._replace(stints=stints)

"""Short ways to state facts."""

import time

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.facts import Outcome, Reason, WorkKey

T = float(int(time.time()) - 3600)  # Recent, so that retention keeps it. The helpers' times are seconds after this.


def key(job="build", name="g", namespace="default"):
    return WorkKey(namespace, job, name)


def node(name="n1", at=0, **more):
    return facts.Node(name, name, T + at, **more)


def queue(at, count=1, reason="capacity", work=None, **more):
    waits = (facts.Wait(usual(Reason(reason)), count, **more),) if count else ()
    return facts.Queue(work or key(), T + at, waits)


def allocation(name, at, reason="starting", *, node="n1", work=None, placed=None, outcome=None, **times):
    """`reason` is None for one that runs. `times` are `wanted`, `started` and `ended`."""
    return facts.Allocation(
        work or key(),
        name,
        node,
        T + at,
        T + (at if placed is None else placed),
        usual(Reason(reason)) if reason else None,
        outcome=Outcome(outcome) if outcome else None,
        **{f"{event}_at": T + seconds for event, seconds in times.items()},
    )

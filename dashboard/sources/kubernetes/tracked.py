"""Holds what is known of each pod, workload and work between one change and the next."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from dashboard import facts
from dashboard.explain.fit import PlacedAllocation
from dashboard.sources.kubernetes import wire
from dashboard.sources.kubernetes.owners import Lineage

REMEMBERED_ENDS = 10
DECODER = msgspec.msgpack.Decoder(wire.Pod)


class TrackedWork:
    __slots__ = ("described", "key", "needs", "parent", "placed", "reported", "unplaced", "workloads")

    def __init__(self, lineage: Lineage) -> None:
        self.key, self.parent = lineage.work, lineage.parent
        self.placed = 0
        self.unplaced: dict[str, TrackedPod] = {}
        self.workloads: dict[str, TrackedWorkload] = {}
        self.needs: frozenset[facts.Need] = frozenset()
        self.reported: tuple[facts.Wait, ...] = ()
        self.described: facts.Work | None = None


class TrackedWorkload:
    """Stands for a Deployment, ReplicaSet, StatefulSet, DaemonSet or Job. What it owns may be seen before it is."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.latest: wire.Workload | None = None
        self.removed = False
        self.work: TrackedWork | None = None
        self.owner = ""  # This is the uid of the workload that owns it.
        self.owned: set[str] = set()  # These are the uids of the workloads that it owns.
        self.pods: dict[str, TrackedPod] = {}  # These have not ended.
        self.stopping: set[str] = set()
        self.newest_pod_at = 0.0
        self.succeeded = 0
        self.ends: list[tuple[float, str]] = []  # Each is the time of a pod's end, and its cause unless it succeeded.
        self.short_since: float | None = None  # It has lacked pods since this time.
        self.owed = 0  # This many of its next pods were reported as waiting before they existed.
        self.failure_reported = False

    def note_end(self, time: float, cause: str) -> None:
        self.succeeded += not cause
        self.ends = sorted([*self.ends, (time, cause)])[-REMEMBERED_ENDS:]


class TrackedPod:
    __slots__ = (
        *("aliased_at", "alike", "claim", "crash", "ended", "family", "is_bound", "need", "owner", "removed"),
        *("reported", "seen_at", "started_at", "stopping", "stored", "waiting", "wanted_at", "work"),
    )

    def __init__(self, pod: wire.Pod) -> None:
        self.store(pod)
        self.family = ("", "", "")  # Its start and its run are compared with those of this family.
        self.work: TrackedWork | None = None
        self.owner: TrackedWorkload | None = None
        self.seen_at = self.aliased_at = self.wanted_at = 0.0
        self.started_at: float | None = None
        self.claim: facts.Claim | None = None  # This is set while the pod takes room on a node.
        self.need: tuple[int, facts.Need] | None = None  # It comes with the builder's version at the time.
        self.waiting: facts.Explanation | None = None
        self.stopping = False  # It has been told to stop, and is not late in doing so.
        self.reported: tuple[object, ...] | None = None
        self.crash: wire.ContainerTerminated | None = None  # This is the last one that was reported.
        self.alike = 0  # This many of its latest crashes ended in the same way.
        self.ended = False  # Its end has been reported.
        self.removed: facts.Outcome | bool = False  # This is `GONE` if its removal was not seen.

    def store(self, pod: wire.Pod) -> None:
        """Keeps a bound pod encoded, because it is seldom read again and then takes far less memory."""
        self.is_bound = bool(pod.spec.node_name)
        self.stored: wire.Pod | bytes = msgspec.msgpack.encode(pod) if self.is_bound else pod

    @property
    def latest(self) -> wire.Pod:
        return DECODER.decode(self.stored) if isinstance(self.stored, bytes) else self.stored

    @contextmanager
    def decoded(self) -> Iterator[wire.Pod]:
        """Keeps the pod decoded while it is read many times."""
        stored = self.stored
        self.stored = pod = self.latest
        yield pod
        self.stored = stored

    def join(self, work: TrackedWork) -> None:
        """Assigns the pod to a work. One with no workload may have a random name, so its family is its prefix."""
        namespace, job, name = work.key
        prefix = self.latest.metadata.generate_name if self.owner is None else ""
        self.work, self.family = work, (namespace, work.parent or prefix or job, name)

    def as_holder(self, claim: facts.Claim) -> PlacedAllocation:
        assert self.work
        waiting = self.waiting
        stuck = (waiting.reason, waiting.verdict) if waiting and waiting.verdict is not facts.Verdict.CLEARS else None
        return PlacedAllocation(self.work.key, claim, self.stopping, self.work.parent, self.wanted_at, stuck)

"""Reads the times and the state of a pod from its status."""

from collections.abc import Iterator

from dashboard.sources.kubernetes import wire

ENDED = ("Succeeded", "Failed")


def created_at(thing: wire.KubeObject) -> float:
    return wire.seconds(thing.metadata.creation_timestamp) or 0.0


def changed_at(pod: wire.Pod, name: str, status: str = "True") -> float | None:
    found = wire.condition(pod.status.conditions, name, status)
    return wire.seconds(found.last_transition_time) if found else None


def placed_at(pod: wire.Pod) -> float:
    return max(changed_at(pod, "PodScheduled") or 0, created_at(pod))


def has_ended(pod: wire.Pod) -> bool:
    return pod.status.phase in ENDED


def is_deleted(thing: wire.KubeObject) -> bool:
    return thing.metadata.deletion_timestamp is not None


def deleted_at(pod: wire.Pod) -> float | None:
    """Returns when the pod was told to stop. Its deletion time is the end of its grace period."""
    deadline = wire.seconds(pod.metadata.deletion_timestamp)
    return deadline and deadline - pod.metadata.deletion_grace_period_seconds


def is_ready(pod: wire.Pod) -> bool:
    return wire.condition(pod.status.conditions, "Ready") is not None


def started_at(pod: wire.Pod) -> float | None:
    """Returns when the last of the main containers first ran, but never a time before the placement."""
    statuses = pod.status.container_statuses
    if not statuses:
        ran = pod.status.phase in ("Running", "Succeeded")
        return max(wire.seconds(pod.status.start_time) or 0, placed_at(pod)) if ran else None
    starts = [first_start(pod, status) for status in statuses]
    return None if None in starts else max(placed_at(pod), *(start or 0 for start in starts))


def first_start(pod: wire.Pod, status: wire.ContainerStatus) -> float | None:
    """Returns None for a container that has not run, and 0 if it has at an unknown time."""
    tries = [each for each in (status.last_state.terminated, status.state.terminated, status.state.running) if each]
    runs = [each for each in tries if isinstance(each, wire.ContainerRunning) or has_run(each)]
    if not runs:
        return None
    # A status shows only the last two tries. The first came soon after the init containers.
    if status.restart_count >= len(tries):
        return changed_at(pod, "Initialized") or 0
    return wire.seconds(runs[0].started_at) or 0


def has_run(ending: wire.ContainerTerminated) -> bool:
    return ending.reason not in ("StartError", "ContainerCannotRun", "ContainerStatusUnknown")


def ended_at(pod: wire.Pod) -> float | None:
    ends = (status.state.terminated for _, status in statuses_of(pod))
    return max(filter(None, (wire.seconds(end.finished_at) for end in ends if end)), default=None)


def statuses_of(pod: wire.Pod) -> Iterator[tuple[str, wire.ContainerStatus]]:
    """Yields each container's status in the order of starting, with its role as a sentence names it."""
    sidecars = {each.name for each in pod.spec.init_containers if each.restart_policy == "Always"}
    for status in pod.status.init_container_statuses:
        yield "sidecar" if status.name in sidecars else "init container", status
    for status in pod.status.container_statuses:
        yield "container", status


def will_restart(pod: wire.Pod, role: str, ending: wire.ContainerTerminated) -> bool:
    policy = pod.spec.restart_policy
    always = role == "sidecar" or (role == "container" and policy == "Always")
    return always or (policy != "Never" and ending.exit_code != 0)

"""Keeps the latest event of each reason for each pod and workload.

The API server deletes an event after an hour, which does not make it untrue, so a note lasts as long as its subject.
"""

from collections.abc import Container
from typing import NamedTuple

from dashboard.facts import Evidence
from dashboard.sources.kubernetes import wire
from dashboard.sources.scrub import scrubbed

Subject = tuple[str, str, str]  # A subject is an object's kind, namespace and name.

SCALE_UP = ("TriggeredScaleUp", "Nominated")  # Cluster Autoscaler sends the first, and Karpenter the second.
NO_SCALE_UP = ("NotTriggerScaleUp", "FailedScaleUp")
SETUP_FAILURES = (
    *("FailedMount", "FailedAttachVolume", "FailedMapVolume", "FailedPrepareDynamicResources"),
    *("FailedCreatePodSandBox", "FailedCreatePodContainer", "NetworkNotReady"),
)
PROGRESS = ("Pulling", "Pulled", "Created", "Started")
RANKS = {reason: rank for rank, reason in enumerate((*SETUP_FAILURES, *PROGRESS))}
# The events of lifecycle hooks are left out, because they quote the command.
KEPT = frozenset(
    (
        *(*SCALE_UP, *NO_SCALE_UP, *SETUP_FAILURES, *PROGRESS),
        *("FailedScheduling", "FailedCreate", "Failed", "BackOff", "Unhealthy", "Killing", "Evicted", "Preempted"),
    )
)
VAGUE_MOUNT = "Unable to attach or mount volumes"  # This follows the event that gives the cause, if there is one.
COMBINED = "(combined from similar events): "
NETWORK_PROBES = ("HTTP probe failed", 'Get "', "dial tcp")
UNCLAIMED_FOR = 60.0  # An event may arrive this many seconds before its subject.


class EventNote(NamedTuple):
    time: float
    reason: str
    container: str
    message: str
    times: int
    uid: str

    @property
    def worth(self) -> tuple[bool, float]:
        return not self.message.startswith(VAGUE_MOUNT), self.time

    @property
    def evidence(self) -> Evidence:
        return Evidence("scheduler", f"{self.reason}: {self.message}", self.time)


def latest(notes: list[EventNote], *reasons: str) -> EventNote | None:
    return next((note for note in reversed(notes) if note.reason in reasons), None)


def message_of(event: wire.KubeEvent) -> str:
    message = event.message.removeprefix(COMBINED)
    if event.reason == "Unhealthy":
        probe, _, output = message.partition(": ")
        # Any other output is a command's, and may repeat the command.
        message = message if output.startswith(NETWORK_PROBES) else probe
    return scrubbed(message)


def note_of(event: wire.KubeEvent) -> EventNote:
    series, about = event.series or wire.EventSeries(), event.involved_object
    stamps = series.last_observed_time, event.last_timestamp, event.event_time, event.metadata.creation_timestamp
    time = next(filter(None, map(wire.seconds, stamps)), 0.0)
    container = about.field_path.partition("{")[2].rstrip("}")
    return EventNote(time, event.reason, container, message_of(event), max(series.count, event.count), about.uid)


class EventNotes:
    def __init__(self) -> None:
        self.by_subject: dict[Subject, list[EventNote]] = {}

    def put(self, event: wire.KubeEvent) -> Subject | None:
        """Returns the event's subject if there is news of it."""
        # "Error: ErrImagePull" and its like only repeat the status, and would hide the event with the cause.
        if event.reason not in KEPT or (event.reason == "Failed" and event.message.startswith("Error: ")):
            return None
        about, note = event.involved_object, note_of(event)
        subject = about.kind, about.namespace or event.metadata.namespace, about.name
        notes = self.by_subject.setdefault(subject, [])
        alike = (
            old for old in notes if (old.reason, old.container, old.uid) == (note.reason, note.container, note.uid)
        )
        if old := next(alike, None):
            if old == note or old.worth > note.worth:
                return None
            notes.remove(old)
        notes.append(note)
        # Times are whole seconds, and a list gives events in no useful order.
        notes.sort(key=lambda each: (each.time, RANKS.get(each.reason, len(RANKS))))
        return subject

    def about(self, kind: str, meta: wire.ObjectMeta) -> list[EventNote]:
        """Returns an object's notes, oldest first, without those of an earlier object that had its name."""
        notes = self.by_subject.get((kind, meta.namespace, meta.name), ())
        return [note for note in notes if note.uid in ("", meta.uid)]

    def forget(self, subject: Subject, uid: str) -> None:
        if rest := [note for note in self.by_subject.pop(subject, ()) if note.uid not in ("", uid)]:
            self.by_subject[subject] = rest

    def keep_only(self, subjects: Container[Subject], now: float) -> None:
        self.by_subject = {
            subject: notes
            for subject, notes in self.by_subject.items()
            if subject in subjects or notes[-1].time > now - UNCLAIMED_FOR
        }

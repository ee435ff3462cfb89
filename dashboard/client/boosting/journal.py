"""Stores what the agent needs after `kill -9`: the values to restore, and the boosts that it has not reported."""

import logging
import os
from pathlib import Path
from typing import Any, Literal

import click
import msgspec
from msgspec import Struct

from dashboard.client.boosting.cgroups import ControlFileChange
from dashboard.client.boosting.task_meta import BoostableTask, BoostRequest, CpuSize

log = logging.getLogger(__name__)
MOST_UNREPORTED = 500
Ending = Literal["elapsed", "task_ended", "overwritten", "withdrawn", "agent_stopped", "recovered"]


class JournalEntry(Struct):
    key: str
    node: str
    task: BoostableTask
    ask: BoostRequest
    factor: float
    changes: list[ControlFileChange]
    started_at: float
    until: float
    ended_at: float | None = None
    ending: Ending | None = None

    def report(self) -> dict[str, Any]:
        values = {
            f"{name}_{change.kind}": int(text.split()[0])
            for change in self.changes
            for name, text in (("usual", change.usual), ("raised", change.raised))
        }
        return values | {
            "key": self.key,
            "allocation": self.task.allocation,
            "task": self.task.name,
            "namespace": self.ask.namespace,
            "job": self.ask.job,
            "name": self.ask.group,
            "factor": self.factor,
            "asked_factor": self.ask.size.factor,
            "asked_seconds": self.ask.size.seconds,
            "started_at": self.started_at,
            "until": self.until,
            "ended_at": self.ended_at,
            "ending": self.ending or "",
        }


class JournalState(Struct):
    maximum: CpuSize | None = None  # This is the operator's maximum, as whywait last gave it.
    active: list[JournalEntry] = []
    unreported: list[JournalEntry] = []  # These boosts have ended.


class Journal:
    def __init__(self, folder: Path) -> None:
        import fcntl  # Windows lacks fcntl, and `whywait --help` loads this module there too.

        self.path, self.state = folder / "boosts.json", JournalState()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.lock = os.open(folder, os.O_RDONLY)
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.path.exists():
                self.state = msgspec.json.decode(self.path.read_bytes(), type=JournalState)
        except BlockingIOError:
            raise click.ClickException(f"Another agent is running with {folder}. A node needs one.") from None
        except OSError as error:
            raise click.ClickException(f"The agent cannot keep its state in {folder}: {error.strerror}.") from None
        except (msgspec.DecodeError, UnicodeError):
            log.warning("%s cannot be read. Any boost that it records stays on until its task restarts.", self.path)

    def save(self) -> None:
        """Replaces the file. It needs no fsync, because whatever loses unwritten data loses the cgroups too."""
        del self.state.unreported[:-MOST_UNREPORTED]
        draft = self.path.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(self.state))
        draft.replace(self.path)

    def close(self) -> None:
        os.close(self.lock)

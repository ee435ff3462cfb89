"""Finds a task's cgroup and its oldest process, and raises its CPU weight and quota on cgroup v1 and v2."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import click
from msgspec import Struct

from dashboard.client.boosting.task_meta import BoostableTask


class CgroupLayout(NamedTuple):
    tasks: tuple[str, ...]  # These are the paths of raw_exec and exec tasks, to be filled in with ALLOCATION.TASK.
    weight: str
    max_weight: int
    quota: str


V1 = CgroupLayout(("nomad/{}",), "cpu.shares", 262_144, "cpu.cfs_quota_us")
V2 = CgroupLayout(
    ("nomad.slice/share.slice/{}.scope", "nomad.slice/reserve.slice/{}.scope"), "cpu.weight", 10_000, "cpu.max"
)
# Docker uses the first path with its systemd driver, and the second with cgroupfs.
CONTAINERS = ("system.slice/docker-{}.scope", "docker/{}")


class ControlFileChange(Struct, frozen=True):
    """A change records one control file's text before a boost, and during it."""

    kind: Literal["weight", "quota"]
    path: str
    usual: str
    raised: str

    def holds(self, text: str) -> bool:
        try:
            return Path(self.path).read_text().strip() == text
        except OSError:
            return False

    def swap(self, old: str, new: str) -> None:
        """Writes `new` only if the file exists and holds `old`, since Nomad or a person may have set another value."""
        if self.holds(old):
            with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), "w") as file:
                file.write(new)


class Process(NamedTuple):
    started: float  # This is in seconds after boot.
    pid: str

    @property
    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started


class CgroupTree:
    def __init__(self, root: Path) -> None:
        if (root / "cgroup.controllers").exists():
            self.layout, self.root = V2, root
        elif (root / "cpu").is_dir():
            self.layout, self.root = V1, root / "cpu"
        else:
            raise click.ClickException(f"{root} has no CPU cgroups. The agent runs on a Linux Nomad client.")
        if not os.access(self.root, os.W_OK):
            raise click.ClickException(f"The agent cannot write under {self.root}. Run it as root.")

    def of_task(self, task: BoostableTask) -> list[Path]:
        """Returns the paths where the task's cgroup may be."""
        valid = re.fullmatch(r"[0-9a-f-]{36}", task.allocation) and not re.search(r"[/\0]", task.name)
        return [self.root / p.format(f"{task.allocation}.{task.name}") for p in self.layout.tasks] if valid else []

    def of_container(self, container: str) -> list[Path]:
        return [self.root / p.format(container) for p in CONTAINERS] if re.fullmatch("[0-9a-f]{64}", container) else []

    def changes(self, cgroup: Path, factor: float) -> Iterator[ControlFileChange]:
        weight, quota = cgroup / self.layout.weight, cgroup / self.layout.quota
        usual = weight.read_text().strip()
        if (raised := min(round(int(usual) * factor), self.layout.max_weight)) > int(usual):
            yield ControlFileChange("weight", str(weight), usual, str(raised))
        # Without a quota the file reads "-1" on v1 and "max PERIOD" on v2.
        usual = quota.read_text().strip() if quota.exists() else ""
        if found := re.fullmatch(r"(\d+)( \d+)?", usual):
            yield ControlFileChange("quota", str(quota), usual, f"{round(int(found[1]) * factor)}{found[2] or ''}")


def oldest_process(cgroup: Path, known: Process | None) -> Process | None:
    """Returns the cgroup's oldest process.

    A task's restart keeps its cgroup, so only its processes tell when it last started.
    """
    try:
        pids = (cgroup / "cgroup.procs").read_text().split()
    except OSError:
        return None
    if known and known.pid in pids:
        return known
    found = []
    for pid in pids:
        with suppress(OSError):
            # The start time is the 20th field after the command's name, which may itself hold anything.
            ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
            found.append(Process(int(ticks) / os.sysconf("SC_CLK_TCK"), pid))
    return min(found, default=None)

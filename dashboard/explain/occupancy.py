"""What the allocations take from each node, in columns: as things stand, or as if some allocations had gone."""

from array import array
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dashboard.explain import fit
from dashboard.explain.fit import Machine
from dashboard.explain.table import STOPPING, Mask, NameCodes, NodeTable, Rows, padded
from dashboard.facts import Distinct, Port

Amounts = NDArray[np.float64]  # Floats hold every real amount exactly, and cannot overflow on an absurd one.
LARGEST = 2.0**63


class Measure(NamedTuple):
    """Something to work out for every node from the node and its allocations."""

    read: Callable[..., object]
    arguments: tuple[Hashable, ...] = ()
    dtype: type = float
    empty: object = 0
    tags: tuple[Hashable, ...] = ()  # If there are any, a node with no allocation of these tags measures `empty`.


class MeasuredColumn:
    def __init__(self, table: NodeTable, measure: Measure) -> None:
        self.table, self.measure = table, measure
        self._values: NDArray[Any] = np.zeros(0, measure.dtype)
        self.version = 0

    def values(self) -> NDArray[Any]:
        table, measure = self.table, self.measure
        if self.version != table.version:
            self._values = values = padded(self._values, len(table.present), measure.empty)
            changed = (table.present & (table.changed_at > self.version)).nonzero()[0]
            tagged = [table.tagged.get(tag, {}) for tag in measure.tags]
            if tagged and sum(map(len, tagged)) < 8 * len(changed):
                values[changed] = measure.empty
                rows = {row for found in tagged for row in found.values() if table.changed_at[row] > self.version}
            else:
                rows = set(changed.tolist())
            for row in rows:
                values[row] = measure.read(table.machines[row], *measure.arguments)
            self.version = table.version
        return self._values


class Holders(NamedTuple):
    largest: list[tuple[str, int]]  # These are jobs with their numbers of copies, the most first.
    jobs: int
    copies: int


class Occupancy:
    """Callers must not write to the columns that this returns."""

    def __init__(self, table: NodeTable) -> None:
        self.table = table
        self.gone: frozenset[str] = frozenset()
        self.stopped: tuple[int, Occupancy] = -1, self

    @staticmethod
    def of(table: NodeTable) -> "Occupancy":
        occupancy: Occupancy = table.shared(Occupancy)
        return occupancy

    def machine(self, row: int) -> Machine:
        return self.table.machines[row]

    def column(self, measure: Measure) -> NDArray[Any]:
        column: MeasuredColumn = self.table.shared(MeasuredColumn, measure)
        return column.values()

    def without(self, keys: Iterable[str]) -> "Occupancy":
        """The result holds only until the table next changes."""
        gone = frozenset(key for key in keys if key in self.table.allocation_rows)
        return ReducedOccupancy(self, gone) if gone else self

    def without_stopping(self) -> "Occupancy":
        if self.stopped[0] != self.table.version:
            self.stopped = self.table.version, self.without(self.table.tagged.get(STOPPING, ()))
        return self.stopped[1]

    def copies(self, distinct: Distinct) -> Rows:
        """Returns the row of each copy that a distinct rule counts."""
        job = distinct.namespace, distinct.job
        placed = self.table.tagged.get(job if distinct.name is None else (*job, distinct.name), {})
        rows = [row for key, row in placed.items() if key not in self.gone] if self.gone else placed.values()
        return np.fromiter(rows, np.intp, len(rows))

    def holders(self, mask: Mask, most: int, ports: tuple[int, ...] = ()) -> Holders:
        """Counts by job the allocations on these nodes, or only those that hold one of these ports."""
        jobs = self.table.jobs
        packed = self.column(Measure(job_codes, (jobs, ports), object, b"", ports))
        codes = np.frombuffer(b"".join(packed.compress(mask).tolist()), np.int64)
        counts = np.bincount(codes)
        total, largest = int(np.count_nonzero(counts)), []
        for _ in range(min(most, total)):
            code = int(counts.argmax())
            if np.count_nonzero(counts == counts[code]) > 1:  # Of jobs that tie, the first one met comes first.
                code = int(codes[counts.take(codes).argmax()])
            largest.append((jobs.names[code], int(counts[code])))
            counts[code] = 0
        return Holders(largest, total, len(codes))


class ReducedOccupancy(Occupancy):
    def __init__(self, whole: Occupancy, gone: frozenset[str]) -> None:
        super().__init__(whole.table)
        self.whole, self.gone = whole, whole.gone | gone
        self.machines: dict[int, Machine] = {}
        for key in gone:
            row = self.table.allocation_rows[key]
            self.machines[row] = self.machine(row).without(key)
        self.columns: dict[Measure, NDArray[Any]] = {}

    def machine(self, row: int) -> Machine:
        return self.machines.get(row) or self.whole.machine(row)

    def column(self, measure: Measure) -> NDArray[Any]:
        if measure not in self.columns:
            self.columns[measure] = values = self.whole.column(measure).copy()
            for row, machine in self.machines.items():
                if not measure.tags or values[row]:
                    values[row] = measure.read(machine, *measure.arguments)
        return self.columns[measure]


def as_float(amount: int) -> float:
    return float(amount) if -LARGEST < amount < LARGEST else LARGEST if amount > 0 else -LARGEST


def total_room(machine: Machine, dimension: str) -> float:
    return as_float(getattr(machine.node.shape.room, dimension))


def free_room(machine: Machine, dimension: str) -> float:
    return as_float(max(getattr(machine.node.shape.room, dimension) - machine.used[dimension], 0))


def core_speed(machine: Machine) -> float:
    return as_float(machine.node.shape.core_speed)


def total_devices(machine: Machine, device: str) -> int:
    return fit.devices_among(device, machine.node.shape.devices.items())


def free_devices(machine: Machine, device: str) -> int:
    return fit.free_devices(device, machine) if machine.node.shape.devices else 0


def total_slots(machine: Machine) -> float:
    return as_float(machine.node.shape.max_allocations) or np.inf


def has_no_slot(machine: Machine) -> bool:
    return 0 < machine.node.shape.max_allocations <= len(machine.allocations)


def address_count(machine: Machine, network: str) -> int:
    return len(machine.node.shape.addresses.get(network, ())) or 1


def port_is_held(machine: Machine, port: Port) -> bool:
    return bool(fit.port_holders(port, machine))


def job_codes(machine: Machine, jobs: NameCodes, ports: tuple[int, ...]) -> bytes:
    """Bytes are used because those of thousands of nodes can be joined much faster than arrays can."""
    held = (a for a in machine.allocations.values() if not ports or any(n in ports for _, n in a.claim.ports))
    return array("q", [jobs.codes[allocation.work.job] for allocation in held]).tobytes()


TOTAL = {name: Measure(total_room, (name,)) for name in fit.DIMENSIONS}
FREE = {name: Measure(free_room, (name,)) for name in fit.DIMENSIONS}
CORE_SPEED = Measure(core_speed)
TOTAL_SLOTS = Measure(total_slots)
NO_SLOT = Measure(has_no_slot, dtype=bool)

"""Keeps columns of what the allocations use on each node, either as it is or with some allocations left out."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dashboard.explain import devices, fit
from dashboard.explain.dialect import Dialect
from dashboard.explain.fit import Lifetime, Machine
from dashboard.explain.table import NodeTable, Rows, padded
from dashboard.explain.units import RESOURCES
from dashboard.facts import Distinct

Amounts = NDArray[np.float64]  # Floats hold every real amount exactly, and cannot overflow on an absurd one.
LARGEST = 2.0**63


class Measure(NamedTuple):
    """A measure defines a value that is computed for every node from the node and its allocations."""

    read: Callable[..., object]
    arguments: tuple[Hashable, ...] = ()
    dtype: type = float
    empty: object = 0
    tags: tuple[Hashable, ...] = ()  # If tags are given, a node with no allocation that has one gets `empty`.


class MeasuredColumn:
    """Holds one measure for every node, and computes it again only for rows that have changed."""

    def __init__(self, table: NodeTable, measure: Measure) -> None:
        self.table, self.measure = table, measure
        self._values: NDArray[Any] = np.zeros(0, measure.dtype)
        self.version = 0

    def values(self) -> NDArray[Any]:
        table, measure = self.table, self.measure
        if self.version != table.version:
            self._values = values = padded(self._values, len(table.present), measure.empty)
            changed = (table.present & (table.row_versions > self.version)).nonzero()[0]
            tagged = [table.tagged.get(tag, {}) for tag in measure.tags]
            if tagged and sum(map(len, tagged)) < 8 * len(changed):
                values[changed] = measure.empty
                rows = {row for found in tagged for row in found.values() if table.row_versions[row] > self.version}
            else:
                rows = set(changed.tolist())
            for row in rows:
                values[row] = measure.read(table.machines[row], *measure.arguments)
            self.version = table.version
        return self._values


class Occupancy:
    """Gives the columns of resource use for a table. Callers must not write to them."""

    def __init__(self, table: NodeTable) -> None:
        self.table = table

    @staticmethod
    def of(table: NodeTable) -> "Occupancy":
        occupancy: Occupancy = table.cached(Occupancy)
        return occupancy

    def machine(self, row: int) -> Machine:
        return self.table.machines[row]

    def column(self, measure: Measure) -> NDArray[Any]:
        column: MeasuredColumn = self.table.cached(MeasuredColumn, measure)
        return column.values()

    def without(self, keys: Iterable[str]) -> "Occupancy":
        """Returns a view that leaves these allocations out. It is valid until the table next changes."""
        excluded = frozenset(key for key in keys if key in self.table.allocation_rows)
        return ReducedOccupancy(self, excluded) if excluded else self

    def after(self, lifetime: Lifetime) -> "Occupancy":
        """Returns a view without the allocations of this lifetime or a shorter one. It follows the table's changes."""
        occupancy: Occupancy = self.table.cached(LastingOccupancy, lifetime)
        return occupancy

    def copies(self, distinct: Distinct) -> Rows:
        """Returns the row of each copy that a distinct rule counts."""
        job = distinct.namespace, distinct.job
        placed = self.table.tagged.get(job if distinct.name is None else (*job, distinct.name), {})
        whole = type(self) is Occupancy
        rows = placed.values() if whole else [r for key, r in placed.items() if key in self.machine(r).allocations]
        return np.fromiter(rows, np.intp, len(rows))


class LastingOccupancy(Occupancy):
    """Keeps columns of its own for the room that is held for longer than some lifetime."""

    def __init__(self, table: NodeTable, lifetime: Lifetime) -> None:
        super().__init__(table)
        self.lifetime = lifetime

    def machine(self, row: int) -> Machine:
        return self.table.machines[row].after(self.lifetime)

    def column(self, measure: Measure) -> NDArray[Any]:
        arguments = self.lifetime, measure.read, *measure.arguments
        return super().column(Measure(read_after, arguments, measure.dtype, measure.empty, measure.tags))


def read_after(machine: Machine, lifetime: Lifetime, read: Callable[..., object], *arguments: Hashable) -> object:
    return read(machine.after(lifetime), *arguments)


class ReducedOccupancy(Occupancy):
    """Shows another occupancy as it would be without some of its allocations."""

    def __init__(self, base: Occupancy, excluded: frozenset[str]) -> None:
        super().__init__(base.table)
        self.base = base
        self.machines: dict[int, Machine] = {}
        for key in excluded:
            row = self.table.allocation_rows[key]
            self.machines[row] = self.machine(row).without(key)
        self.columns: dict[Measure, NDArray[Any]] = {}

    def machine(self, row: int) -> Machine:
        return self.machines.get(row) or self.base.machine(row)

    def column(self, measure: Measure) -> NDArray[Any]:
        if measure not in self.columns:
            self.columns[measure] = values = self.base.column(measure).copy()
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


def total_devices(machine: Machine, kind: str, earlier: tuple[int, ...], dialect: Dialect) -> int:
    return devices.available(kind, earlier, machine.node.shape.devices, dialect) if machine.node.shape.devices else 0


def free_devices(machine: Machine, kind: str, earlier: tuple[int, ...], dialect: Dialect) -> int:
    return devices.available(kind, earlier, fit.free_devices(machine), dialect) if machine.node.shape.devices else 0


def usable_devices(machine: Machine, kind: str, smallest: int, dialect: Dialect) -> int:
    return devices.usable(kind, smallest, machine.node.shape.devices, dialect) if machine.node.shape.devices else 0


def total_slots(machine: Machine) -> float:
    return as_float(machine.node.shape.max_allocations) or np.inf


def free_slots(machine: Machine) -> float:
    return total_slots(machine) - len(machine.allocations)


def has_no_slot(machine: Machine) -> bool:
    return 0 < machine.node.shape.max_allocations <= len(machine.allocations)


def address_count(machine: Machine, network: str) -> int:
    return len(machine.node.shape.addresses.get(network, ())) or 1


TOTAL = {name: Measure(total_room, (name,)) for name in RESOURCES}
FREE = {name: Measure(free_room, (name,)) for name in RESOURCES}
CORE_SPEED = Measure(core_speed)
TOTAL_SLOTS = Measure(total_slots)
FREE_SLOTS = Measure(free_slots)
NO_SLOT = Measure(has_no_slot, dtype=bool)

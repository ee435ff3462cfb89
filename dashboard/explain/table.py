"""Stores a source's nodes as NumPy columns, with one row for each node.

A column is built when it is first requested. From then on only the rows that have changed are read again.
"""

import weakref
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dashboard.explain import peers
from dashboard.explain.dialect import Dialect
from dashboard.explain.fit import Lifetime, Machine, PlacedAllocation
from dashboard.facts import Need, Node, PeerRule

Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]


class NodeTable:
    """Holds the nodes and their allocations, and records which rows change so that columns can catch up."""

    def __init__(self, dialect: Dialect, machines: Iterable[Machine] = ()) -> None:
        self.dialect = dialect
        self.rows: dict[str, int] = {}  # This maps a node's key to its row.
        self.keys: dict[int, str] = {}
        self.machines: dict[int, Machine] = {}
        self.spare_rows: list[int] = []
        self.present: Mask = np.zeros(0, bool)
        # Every change takes the next version. These record the last change of any kind, the last change to a node
        # itself and the last placement, for the table and for each row.
        self.version = self.node_version = 0
        self.row_versions: Rows = np.zeros(0, np.intp)
        self.node_versions: Rows = np.zeros(0, np.intp)
        self.placement_versions: Rows = np.zeros(0, np.intp)
        self.allocation_rows: dict[str, int] = {}
        # Each tag from `tags_of` maps to its allocations' keys and rows.
        self.tagged: dict[Hashable, dict[str, int]] = {}
        # The rules with which allocations repel work, under each label by which that work can find them.
        self.repelling: dict[tuple[str, str] | None, set[PeerRule]] = {}
        self.tainted = 0  # This counts the nodes that have a taint.
        self.lifetimes: Counter[Lifetime] = Counter()
        self.attribute_names: Counter[str] = Counter()
        self.driver_names: Counter[str] = Counter()
        # Columns refer to the table weakly, so a table that is done with is freed without a full garbage collection.
        self.cached = lru_cache(maxsize=16384)(partial(make, weakref.proxy(self)))
        self.ordered: tuple[int, Rows] = 0, np.zeros(0, np.intp)
        for machine in machines:
            self.set_node(machine.node)
            for key, allocation in machine.allocations.items():
                self.add(machine.node.key, key, allocation)

    def __len__(self) -> int:
        return len(self.rows)

    def get(self, key: str) -> Machine | None:
        return self.machines[self.rows[key]] if key in self.rows else None

    def column(self, read: Callable[..., Hashable], *arguments: Hashable) -> "Column":
        column: Column = self.cached(Column, read, *arguments)
        return column

    def set_node(self, node: Node) -> None:
        if machine := self.get(node.key):
            row = self.rows[node.key]
            self.forget_names(machine.node)
            machine.node = node
        else:
            row = self.rows[node.key] = self.spare_row()
            self.keys[row] = node.key
            self.machines[row], self.present[row], self.placement_versions[row] = Machine(node), True, self.version + 1
        self.attribute_names.update(node.shape.attributes.keys())
        self.tainted += bool(node.shape.taints)
        self.driver_names.update(node.shape.drivers.keys())
        self.mark_changed(row, node=True)

    def remove_node(self, key: str) -> None:
        if machine := self.get(key):
            for allocation in list(machine.allocations):
                self.remove(allocation)
            self.forget_names(machine.node)
            row = self.rows.pop(key)
            del self.machines[row], self.keys[row]
            self.present[row] = False
            self.spare_rows.append(row)
            self.mark_changed(row, node=True)

    def forget_names(self, node: Node) -> None:
        self.tainted -= bool(node.shape.taints)
        for counts, names in ((self.attribute_names, node.shape.attributes), (self.driver_names, node.shape.drivers)):
            for name in names:
                counts[name] -= 1
                if not counts[name]:
                    del counts[name]

    def spare_row(self) -> int:
        if not self.spare_rows:
            size = len(self.present)
            larger = size + size // 8 + 1
            self.spare_rows = list(reversed(range(size, larger)))
            self.present, self.row_versions = padded(self.present, larger), padded(self.row_versions, larger)
            self.placement_versions, self.node_versions = (
                padded(self.placement_versions, larger),
                padded(self.node_versions, larger),
            )
        return self.spare_rows.pop()

    def add(self, node: str, key: str, allocation: PlacedAllocation) -> None:
        """Puts an allocation on a node that is in the table, or updates one that is there already."""
        row = self.rows[node]
        machine = self.machines[row]
        self.lifetimes[allocation.lifetime] += 1
        if self.allocation_rows.get(key) == row:
            self.unindex(key, machine.allocations[key])
        else:
            self.remove(key)
            self.placement_versions[row] = self.version + 1
        machine.add(key, allocation)
        self.allocation_rows[key] = row
        for tag in tags_of(allocation):
            self.tagged.setdefault(tag, {})[key] = row
        for rule in allocation.claim.repels:
            for anchor in peers.anchors_of(rule):
                self.repelling.setdefault(anchor, set()).add(rule)
        self.mark_changed(row)

    def remove(self, key: str) -> None:
        if (row := self.allocation_rows.pop(key, None)) is not None:
            self.unindex(key, self.machines[row].allocations[key])
            self.machines[row].remove(key)
            self.mark_changed(row)

    def unindex(self, key: str, allocation: PlacedAllocation) -> None:
        self.lifetimes[allocation.lifetime] -= 1
        for tag in tags_of(allocation):
            del self.tagged[tag][key]
            if not self.tagged[tag]:
                del self.tagged[tag]
                if isinstance(tag, PeerRule):
                    self.forget_repelling(tag)

    def forget_repelling(self, rule: PeerRule) -> None:
        for anchor in peers.anchors_of(rule):
            self.repelling[anchor].discard(rule)
            if not self.repelling[anchor]:
                del self.repelling[anchor]

    def rules_repelling(self, need: Need) -> list[PeerRule]:
        """Returns the rules of placed allocations that select a need."""
        if not self.repelling:
            return []
        near = {rule for anchor in (None, *need.labels) for rule in self.repelling.get(anchor, ())}
        return sorted((rule for rule in near if peers.selects_need(rule, need)), key=repr)

    def mark_changed(self, row: int, *, node: bool = False) -> None:
        self.version += 1
        self.row_versions[row] = self.version
        if node:
            self.node_versions[row] = self.node_version = self.version

    def by_name(self, mask: Mask) -> Rows:
        """Returns the rows of a mask in the order of their nodes' names."""
        if self.ordered[0] != self.node_version:
            names = self.column(name_of)
            # NumPy sorts the smallest integers in linear time.
            ranks = np.empty(len(names.order()), np.min_scalar_type(len(names.values)))
            ranks[names.order()] = np.arange(len(ranks))
            self.ordered = self.node_version, np.argsort(ranks.take(names.codes()), kind="stable")
        order = self.ordered[1]
        return order.compress(mask.take(order))


def make(table: NodeTable, factory: Callable[..., Any], *arguments: Hashable) -> Any:
    """Builds a column or test. Callers go through `NodeTable.cached`, so that needs with one requirement share it."""
    return factory(table, *arguments)


def name_of(node: Node) -> str:
    return node.name


def tags_of(allocation: PlacedAllocation) -> set[Hashable]:
    """Returns an allocation's index keys: its work, its job, each port that it holds, and what peer rules look for."""
    work, claim = allocation.work, allocation.claim
    tags: set[Hashable] = {work, work[:2], *(number for _, number in claim.ports)}
    if claim.labels or claim.repels:
        tags.update(peers.claim_tags(work.namespace, claim))
    return tags


def padded(array: NDArray[Any], size: int, filler: object = 0) -> NDArray[Any]:
    return array if len(array) == size else np.concatenate([array, np.full(size - len(array), filler, array.dtype)])


class Column:
    """A column holds one property of every node, as a list of distinct values and each row's index into it."""

    def __init__(self, table: NodeTable, read: Callable[..., Hashable], *arguments: Hashable) -> None:
        self.table, self.read, self.arguments = table, read, arguments
        self.clear()

    def clear(self) -> None:
        self.values: list[Any] = [""]  # The first value is a placeholder for rows that have no node.
        self.code_of: dict[Hashable, int] = {}
        self._codes: Rows = np.zeros(0, np.intp)
        self._order: Rows = np.zeros(0, np.intp)
        self.version = 0

    def codes(self) -> Rows:
        table = self.table
        if self.version != table.node_version:
            # The values of nodes that have left would otherwise pile up for ever.
            if len(self.values) > 2 * len(table.present) + 16:
                self.clear()
            self._codes = padded(self._codes, len(table.present))
            for row in (table.present & (table.node_versions > self.version)).nonzero()[0].tolist():
                value = self.read(table.machines[row].node, *self.arguments)
                if value not in self.code_of:
                    self.code_of[value] = len(self.values)
                    self.values.append(value)
                self._codes[row] = self.code_of[value]
            self.version = table.node_version
        return self._codes

    def order(self) -> Rows:
        """Returns the codes in the order of their values, which must be text."""
        self.codes()
        values = self.values
        if new := sorted(range(len(self._order), len(values)), key=values.__getitem__):
            places = [bisect(self._order, values[code], key=values.__getitem__) for code in new]
            self._order = np.insert(self._order, places, new)
        return self._order

    def distinct(self, mask: Mask, most: int | None = None) -> tuple[list[str], int]:
        """Returns the first values that these rows have, sorted, and how many values they have in all."""
        order = self.order()
        found = order.compress(np.bincount(self.codes().compress(mask), minlength=len(order)).take(order))
        return [self.values[code] for code in found[:most].tolist()], len(found)


class ValueTest:
    """Tests the values of one column, running only once for each distinct value."""

    def __init__(
        self, column: Column, passes: Callable[[Any], bool], special: tuple[str | None, ...] | None = None
    ) -> None:
        """If `special` is given, all other values share one result, which makes a column of unique values cheap."""
        self.column, self.passes, self.special = column, passes, special
        self.values: list[Any] = []
        self.fails: Mask = np.zeros(1, bool)
        self._failing: Mask = np.zeros(0, bool)
        self.version = 0

    def failing(self) -> Mask:
        column = self.column
        if self.version != column.table.node_version:
            codes = column.codes()
            if self.values is not column.values:
                self.values, self.fails = column.values, np.zeros(1, bool)
            if len(self.fails) < len(self.values):
                self.test_new_values()
            self._failing, self.version = self.fails.take(codes), column.version
        return self._failing

    def test_new_values(self) -> None:
        if self.special is None:
            passed = np.fromiter(map(self.passes, self.values[len(self.fails) :]), bool)
            self.fails = np.concatenate([self.fails, ~passed])
            return
        ordinary = "".join(filter(None, self.special)) + "?"
        self.fails = padded(self.fails, len(self.values), not self.passes(ordinary))
        for value in self.special:
            if code := self.column.code_of.get(value):
                self.fails[code] = not self.passes(value)

"""Groups all nodes by what stops one need from fitting, and summarises the groups for the sentences."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dashboard.explain import fit
from dashboard.explain.checks import Matcher, NodeCheck, group_by_obstacle
from dashboard.explain.fit import Machine, Obstacle, ObstacleKind, Subject
from dashboard.explain.outlook import Outlook, outlook_of
from dashboard.explain.table import Mask, Rows
from dashboard.facts import Node
from dashboard.wording import listed

NEAREST = 50  # A diagnosis lists at most this many of the nodes that come closest to fitting.
OBSTACLE_WEIGHT = 2.0**44  # When nodes are ranked, one more obstacle outweighs any amount of free resources.


class Cause(NamedTuple):
    """A cause is one unmet requirement, with the number of nodes that fail it."""

    wanted: str
    subject: Subject
    nodes: int


class Assessment:
    """An assessment says how well each node fits one need, and is valid until the table next changes.

    Making one is cheap, because it builds no sentences.
    """

    def __init__(self, matcher: Matcher) -> None:
        self.matcher, self.need, self.table = matcher, matcher.need, matcher.table
        self.dialect = matcher.dialect
        self.occupancy_checks: list[NodeCheck] = []
        self.usable_groups: dict[ObstacleKind, Mask] = {}
        self.sorted_rows: dict[ObstacleKind, Rows] = {}
        if matcher.version != self.table.node_version:
            self.when_empty = matcher.group_empty_nodes()
        usable, self.kind = matcher.usable()  # `kind` is what stops the nodes that come closest.
        if self.kind is ObstacleKind.NONE:
            self.occupancy = matcher.current_occupancy()
            self.occupancy_checks = list(matcher.occupancy_checks(self.occupancy))
            self.usable_groups = group_by_obstacle(usable, self.occupancy_checks)
            self.kind = max(self.usable_groups)
        else:
            self.occupancy = matcher.occupancy

    @property
    def fitting(self) -> Mask | None:
        return self.usable_groups.get(ObstacleKind.NONE)

    @cached_property
    def outlook(self) -> Outlook:
        return outlook_of(self.matcher)

    @property
    def held_up(self) -> bool:
        """Says whether other allocations are what keeps the need out, so that its outlook decides its verdict."""
        return self.kind in (ObstacleKind.DISTINCT, ObstacleKind.PORT, ObstacleKind.ROOM)

    @cached_property
    def port_holding_nodes(self) -> Mask:
        """Returns the nodes on which only other allocations, and no reservation, keep a needed port from it."""
        nodes = self.groups[ObstacleKind.PORT]
        for reserved in self.matcher.reserved:
            nodes = nodes & ~reserved.failing()
        return nodes

    @property
    def port_is_reserved(self) -> bool:
        """Says whether all the closest nodes reserve a needed port for themselves."""
        return self.kind is ObstacleKind.PORT and not self.port_holding_nodes.any()

    @cached_property
    def when_empty(self) -> tuple[list[NodeCheck], dict[ObstacleKind, Mask]]:
        return self.matcher.group_empty_nodes()

    @cached_property
    def groups(self) -> dict[ObstacleKind, Mask]:
        """Groups the nodes by their most fundamental obstacle. The groups that come closest to fitting are first."""
        return dict(sorted((self.when_empty[1] | self.usable_groups).items(), reverse=True))

    @property
    def closest(self) -> Mask:
        return self.groups.get(self.kind, self.table.present)

    def rows(self, kind: ObstacleKind) -> Rows:
        """Returns a group's rows in the order of their nodes' names."""
        if kind not in self.sorted_rows:
            self.sorted_rows[kind] = self.table.by_name(self.groups[kind])
        return self.sorted_rows[kind]

    def nodes(self, rows: Rows) -> list[Node]:
        machines = self.table.machines
        return [machines[row].node for row in rows.tolist()]

    def names(self, kind: ObstacleKind) -> str:
        rows = self.rows(kind)
        return listed([node.name for node in self.nodes(rows[:3])], total=len(rows))

    def checks(self, kind: ObstacleKind) -> list[NodeCheck]:
        """Returns all the checks that a node of this group can fail."""
        checks = self.when_empty[0] if kind <= ObstacleKind.STATE else self.occupancy_checks
        return [check for check in checks if check.kind >= kind]

    def causes(self, kind: ObstacleKind) -> list[Cause]:
        """Returns the obstacles that put nodes in this group, those that stop the most nodes first."""
        found = [
            (first, place, Cause(wanted, check.subject, count))
            for place, check in enumerate(self.checks(kind))
            if check.kind is kind
            for first, wanted, count in self.wordings(check, self.groups[kind] & check.failing)
        ]
        causes: dict[str, Cause] = {}
        for _, _, cause in sorted(found):
            same = causes.get(cause.wanted)
            causes[cause.wanted] = same._replace(nodes=same.nodes + cause.nodes) if same else cause
        return sorted(causes.values(), key=lambda cause: -cause.nodes)

    def wordings(self, check: NodeCheck, failing: Mask) -> Iterator[tuple[int, str, int]]:
        """Yields each wording of a check, with the first row that gets it and the number that do."""
        if isinstance(check.wanted, str):
            if count := int(np.count_nonzero(failing)):
                yield int(failing.argmax()), check.wanted, count
            return
        assert check.variants is not None
        rows = failing.nonzero()[0]
        variants = check.variants.take(rows)
        while len(rows):
            others = variants != variants[0]
            first = int(rows[0])
            yield first, check.wanted(self.table.machines[first].node), len(rows) - int(np.count_nonzero(others))
            rows, variants = rows.compress(others), variants.compress(others)

    def ranked(self, kind: ObstacleKind, checks: list[NodeCheck], most: int) -> Rows:
        """Returns a group's best rows, ordered by fewest failed checks, then smallest shortfall, then name."""
        rows = self.rows(kind)
        if len(rows) == 1 or len(checks) == 0 or (len(checks) == 1 and checks[0].amounts is None):
            return rows[:most]
        distances = np.zeros(len(rows))
        for check in checks:
            if np.count_nonzero(failing := check.failing.take(rows)):
                distances += failing * (OBSTACLE_WEIGHT - (0 if check.amounts is None else check.amounts.take(rows)))
        if len(rows) > most:
            near = distances <= np.partition(distances, most - 1)[most - 1]
            rows, distances = rows.compress(near), distances.compress(near)
        return rows.take(distances.argsort(kind="stable")[:most])

    @cached_property
    def nearest(self) -> list[int]:
        """Lists the rows of the nodes that come closest to fitting, best first."""
        rows: list[int] = []
        for kind in self.groups:
            if len(rows) < NEAREST:
                rows += self.ranked(kind, self.checks(kind), NEAREST - len(rows)).tolist()
        return rows

    def best(self) -> tuple[Machine, list[Obstacle]]:
        """Returns the node that lacks the least among those that are too small or too full, and what it lacks."""
        if self.kind is ObstacleKind.ROOM:
            machine = self.occupancy.machine(self.nearest[0])
            return machine, list(fit.capacity_obstacles(self.need, machine, self.dialect))
        checks = [check for check in self.checks(self.kind) if check.kind is self.kind]
        machine = self.occupancy.machine(int(self.ranked(self.kind, checks, 1)[0]))
        return machine, [
            found
            for found in fit.empty_node_obstacles(self.need, machine.node, self.dialect)
            if found.kind is self.kind
        ]

"""Turns the nodes of a past window into the simulator's hosts, with or without a change to their number."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from math import inf
from statistics import median_low

import msgspec
import numpy as np

from dashboard.delays.phases import Span
from dashboard.estimates.scenes.capacity import UNLIMITED, Size
from dashboard.simulate.model import Host
from dashboard.whatif.past import Past, PastCopy, PastNode
from dashboard.whatif.questions import AddedNodes, Unanswerable
from dashboard.wording import counted, listed

CPU, MEMORY = 0, 1


def most_at_once(copies: Sequence[PastCopy]) -> int:
    """Counts the most copies that were on a node together. An end may be reported just after the next placement."""
    begins, ends = np.array([(copy.placed_at, copy.ended_at) for copy in copies]).T
    ends = np.sort(ends - np.minimum((ends - begins) / 20, 1))
    begins.sort()
    return max(int((np.arange(1, len(copies) + 1) - ends.searchsorted(begins, "right")).max()), 1)


def time_ready(node: PastNode) -> float:
    return sum(until - since for since, until in node.ready)


class PoolSizes:
    """Says in which dimensions a pool's nodes and work are both known. With none, its nodes have only slots."""

    def __init__(self, nodes: Sequence[PastNode], sizes: Counter[Size], pushed: bool) -> None:
        known = [size for size in sizes.elements() if any(size)]
        self.usual = tuple(map(median_low, zip(*known, strict=True)))
        # A pushed node that gives no size is not empty, whereas a followed one that lists no device has none.
        stated = all if pushed else any
        self.dimensions = {d for d in range(5) if any(s[d] for s in sizes) and stated(n.size[d] for n in nodes)}
        if 2 * len(known) < sizes.total():
            self.dimensions = set()


class PastSizes:
    """Gives the room that each node has and each copy needs. The last dimension counts slots."""

    def __init__(self, past: Past) -> None:
        on_node, nodes = defaultdict(list), defaultdict(list)
        for copy in past.copies:
            on_node[copy.node].append(copy)
        sizes: defaultdict[str, Counter[Size]] = defaultdict(Counter)
        for number, node in enumerate(past.nodes):
            nodes[node.pool].append(node)
            sizes[node.pool].update(copy.job.size for copy in on_node[number])
        self.pools = {pool: PoolSizes(nodes[pool], sizes[pool], past.source.pushed) for pool in nodes}
        self.dimensions = sorted(set().union(*(pool.dimensions for pool in self.pools.values())))
        self.guessed_pools = set()
        for number, node in enumerate(past.nodes):
            if not (node.slots or self.pools[node.pool].dimensions) and on_node[number]:
                node.slots = most_at_once(on_node[number]) if len(on_node[number]) > 1 else 1
                self.guessed_pools.add(node.pool)
        self.needed = cache(self.find_needed)

    def offered(self, node: PastNode) -> tuple[float, ...]:
        known = self.pools[node.pool].dimensions
        return *(node.size[d] * (d in known) for d in self.dimensions), node.slots or UNLIMITED * bool(known)

    def find_needed(self, size: Size, pool: str, node_size: Size) -> tuple[float, ...]:
        """A copy needs no more than its own node has, since it did run there."""
        known, amounts = self.pools[pool].dimensions, size if any(size) else self.pools[pool].usual
        return *(min(amounts[d], node_size[d] or inf) if d in known else 0 for d in self.dimensions), 1


class ReplayedCluster:
    """Has a host for each of the past's nodes, in the same order, and then one for each added node."""

    def __init__(self, past: Past, sizes: PastSizes, change: AddedNodes | None = None) -> None:
        self.past, self.sizes = past, sizes
        self.notes: list[str] = []
        self.removed = self.choose_removed(change) if change and change.number < 0 else set()
        self.nodes = past.nodes + ([self.new_node(change)] * change.number if change and change.number >= 0 else [])
        self.hosts = [self.host(node, [] if n in self.removed else node.ready) for n, node in enumerate(self.nodes)]
        pools = defaultdict(list)
        for host, node in enumerate(self.nodes):
            pools[node.pool].append(host)
        self.pools = {pool: frozenset(hosts) if len(pools) > 1 else None for pool, hosts in pools.items()}

    def host(self, node: PastNode, ready: list[Span]) -> Host:
        if not ready:
            return Host(self.sizes.offered(node), inf, inf)
        pauses = tuple((start, end) for (_, start), (end, _) in pairwise(ready) if start < end)
        # A node that was there at the window's end stays, so that whatever the change delays past it can still start.
        until = inf if ready[-1][1] >= self.past.question.until else ready[-1][1]
        return Host(self.sizes.offered(node), ready[0][0], until, pauses)

    def members(self, change: AddedNodes) -> dict[int, PastNode]:
        pools = {
            pool
            for pool in self.sizes.pools
            if pool in self.past.shown_pools or not self.past.question.viewer.restricted
        }
        pool = next(iter(pools)) if not change.pool and len(pools) == 1 else change.pool
        if pool not in pools:
            names = listed([f"“{name}”" for name in sorted(pools)], 10, "or")
            raise Unanswerable("add_nodes", f"Name a pool that had nodes in this window: {names}.")
        return {number: node for number, node in enumerate(self.past.nodes) if node.pool == pool}

    def new_node(self, change: AddedNodes) -> PastNode:
        """Returns a node like most of those in its pool, apart from any size that was asked for."""
        nodes = self.members(change).values()
        seconds: Counter[tuple[Size, int]] = Counter()
        for node in nodes:
            seconds[node.size, node.slots] += 1 + round(time_ready(node)) if node.slots or any(node.size) else 0
        model = next(node for node in nodes if (node.size, node.slots) == seconds.most_common(1)[0][0])
        size = change.cpu or model.size[CPU], change.memory or model.size[MEMORY], *model.size[2:]
        known = self.sizes.pools[model.pool].dimensions
        scale = self.past.source.dialect.scale
        units = (CPU, scale.cpu_unit), (MEMORY, scale.memory_unit)
        parts = [f"{size[d]:,.0f} {unit}" for d, unit in units if d in known]
        parts += [counted(model.slots, "slot")] if model.slots else []
        if change.number and parts:
            self.notes.append(f"Each new node has {listed(parts)}.")
        if (change.cpu and CPU not in known) or (change.memory and MEMORY not in known):
            self.notes.append("A size that is not known for both the pool's nodes and its work was ignored.")
        return msgspec.structs.replace(model, pk=0, name="", size=size, ready=[(-inf, inf)])

    def choose_removed(self, change: AddedNodes) -> set[int]:
        """Chooses the nodes of the given size that were ready for longest, and among those the newest."""
        ready = {number: node for number, node in self.members(change).items() if node.ready}
        names = {node.pk: node.name for node in ready.values()}
        seconds: defaultdict[int, float] = defaultdict(float)
        for node in ready.values():
            if change.cpu in (None, node.size[CPU]) and change.memory in (None, round(node.size[MEMORY])):
                seconds[node.pk] += time_ready(node)
        if -change.number >= len(names):
            raise Unanswerable("add_nodes", f"The pool had {counted(len(names), 'node')}, and one has to stay.")
        if -change.number > len(seconds):
            raise Unanswerable("add_nodes", f"The pool had {counted(len(seconds), 'node')} of that size.")
        removed = set(sorted(seconds, key=lambda pk: (seconds[pk], pk))[change.number :])
        self.notes.append(f"The replay takes away {listed(sorted(names[pk] for pk in removed))}.")
        return {number for number, node in ready.items() if node.pk in removed}

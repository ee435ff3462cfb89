"""Turns the nodes of a past window into the simulator's hosts, with or without a change to their number."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from math import inf
from statistics import median_low

import msgspec
import numpy as np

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
        for pk, node in past.nodes.items():
            nodes[node.pool].append(node)
            sizes[node.pool].update(copy.job.size for copy in on_node[pk])
        self.pools = {pool: PoolSizes(nodes[pool], sizes[pool], past.source.pushed) for pool in nodes}
        self.dimensions = sorted(set().union(*(pool.dimensions for pool in self.pools.values())))
        self.guessed_pools = set()
        for pk, node in past.nodes.items():
            if not (node.slots or self.pools[node.pool].dimensions) and on_node[pk]:
                node.slots = most_at_once(on_node[pk]) if len(on_node[pk]) > 1 else 1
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
    """Has a host for each span in which a node was ready."""

    def __init__(self, past: Past, sizes: PastSizes, change: AddedNodes | None = None) -> None:
        self.past, self.sizes = past, sizes
        self.hosts: list[Host] = []
        self.nodes: list[PastNode] = []  # This has the node of each host.
        self.hosts_of: defaultdict[int, list[int]] = defaultdict(list)
        self.notes: list[str] = []
        self.removed = self.choose_removed(change) if change and change.number < 0 else set()
        for pk, node in past.nodes.items():
            for since, until in (pk not in self.removed and node.ready) or [(inf, inf)]:
                self.hosts_of[pk].append(len(self.hosts))
                self.add(node, since, until)
        if change and change.number >= 0:
            node = self.new_node(change)
            for _ in range(change.number):
                self.add(node, -inf, inf)
        pools = defaultdict(list)
        for host, node in enumerate(self.nodes):
            pools[node.pool].append(host)
        self.pools = {pool: frozenset(hosts) if len(pools) > 1 else None for pool, hosts in pools.items()}

    def add(self, node: PastNode, since: float, until: float) -> None:
        # A node that was there at the window's end stays, so that whatever the change delays past it can still start.
        self.hosts.append(Host(self.sizes.offered(node), since, inf if until >= self.past.question.until else until))
        self.nodes.append(node)

    def host_of(self, copy: PastCopy) -> int:
        hosts = self.hosts_of[copy.node]
        if len(hosts) == 1:
            return hosts[0]
        return next((host for host in hosts if copy.placed_at < self.hosts[host].until), hosts[-1])

    def members(self, change: AddedNodes) -> dict[int, PastNode]:
        pools = self.sizes.pools
        pool = next(iter(pools)) if change.pool is None and len(pools) == 1 else change.pool
        if pool not in pools:
            names = listed([f"“{name}”" for name in sorted(pools)], 10, "or")
            raise Unanswerable("add_nodes", f"Name a pool that had nodes in this window: {names}.")
        return {pk: node for pk, node in self.past.nodes.items() if node.pool == pool}

    def new_node(self, change: AddedNodes) -> PastNode:
        """Returns a node like most of those in its pool, apart from any size that was asked for."""
        nodes = self.members(change).values()
        usual = Counter((node.size, node.slots) for node in nodes if node.slots or any(node.size)).most_common(1)[0][0]
        model = next(node for node in nodes if (node.size, node.slots) == usual)
        size = change.cpu or model.size[CPU], change.memory or model.size[MEMORY], *model.size[2:]
        known = self.sizes.pools[model.pool].dimensions
        parts = [f"{size[d]:,} {unit}" for d, unit in ((CPU, "MHz"), (MEMORY, "MB")) if d in known]
        parts += [counted(model.slots, "slot")] if model.slots else []
        if change.number and parts:
            self.notes.append(f"Each new node has {listed(parts)}.")
        if (change.cpu and CPU not in known) or (change.memory and MEMORY not in known):
            self.notes.append("A size that is not known for both the pool's nodes and its work was ignored.")
        return msgspec.structs.replace(model, name="", size=size)

    def choose_removed(self, change: AddedNodes) -> set[int]:
        """Chooses the nodes of the given size that were ready for longest, and among those the newest."""
        question = self.past.question
        ready = {pk: node for pk, node in self.members(change).items() if node.ready}
        seconds = {
            pk: sum(min(until, question.until) - max(since, question.since) for since, until in node.ready)
            for pk, node in ready.items()
            if change.cpu in (None, node.size[CPU]) and change.memory in (None, node.size[MEMORY])
        }
        if -change.number >= len(ready):
            raise Unanswerable("add_nodes", f"The pool had {counted(len(ready), 'node')}, and one has to stay.")
        if -change.number > len(seconds):
            raise Unanswerable("add_nodes", f"The pool had {counted(len(seconds), 'node')} of that size.")
        removed = sorted(seconds, key=lambda pk: (seconds[pk], pk))[change.number :]
        self.notes.append(f"The replay takes away {listed([ready[pk].name for pk in removed])}.")
        return set(removed)

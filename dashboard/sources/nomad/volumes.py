"""Explains work that Nomad refuses for a volume's claims, state or capabilities, none of which a node shows."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from dashboard.facts import SERVICE, Evidence, Explanation, Reason, Rule, Verdict, WorkKey
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.jobs import AllocationState, GroupState, JobState
from dashboard.sources.nomad.lookups import NOT_FOUND, Lookup
from dashboard.wording import listed

HOST_REFUSAL = "missing compatible host volumes"
MOST_EXAMINED = 10  # This many of a volume's namesakes on other nodes are looked up.
MOST_COPIES = 1000
MOST_REMEMBERED = 10_000
VolumeKey = tuple[str, bool, str]  # A key is a namespace, whether the volume is a CSI volume, and its name.


def index_of(allocation: wire.NomadAllocation) -> str:
    """Returns the end of an allocation's name, such as `[2]`, which `per_alloc` adds to a volume's name."""
    return "[" + allocation.Name.rpartition("[")[2]


def requests_of(group: GroupState) -> list[wire.Volume]:
    return list((group.spec.Volumes or {}).values()) if group.spec else []


class VolumeIndex:
    """Knows which nodes have each host volume, which allocations write to each volume, and where sticky ones were."""

    def __init__(self) -> None:
        self.nodes: dict[str, dict[str, str]] = {}  # Each name maps node ids to the volume's id, or to "" if static.
        self.names: dict[str, list[str]] = {}  # Each node's id maps to the names of its volumes.
        self.writers: dict[VolumeKey, dict[str, AllocationState]] = {}
        self.written: dict[str, set[VolumeKey]] = {}  # Each allocation's id maps to the volumes that it writes to.
        # Each copy's name maps to the index and node of its latest placement. A claim outlives a stopped job.
        self.sticky: dict[WorkKey, dict[str, tuple[int, str]]] = {}

    def set_node(self, key: str, volumes: Mapping[str, wire.Volume] | None) -> None:
        for name in self.names.pop(key, ()):
            del self.nodes[name][key]
            if not self.nodes[name]:
                del self.nodes[name]
        for name, volume in (volumes or {}).items():
            self.nodes.setdefault(name, {})[key] = volume.ID
            self.names.setdefault(key, []).append(name)

    def add(self, placed: AllocationState) -> None:
        allocation = placed.latest
        for request in requests_of(placed.group):
            if not request.ReadOnly:
                name = request.Source + (index_of(allocation) if request.PerAlloc else "")
                key = allocation.Namespace, request.Type == "csi", name
                self.writers.setdefault(key, {})[allocation.ID] = placed
                self.written.setdefault(allocation.ID, set()).add(key)
            if request.Sticky:
                copies = self.sticky.setdefault(placed.group.work, {})
                placement = allocation.CreateIndex, allocation.NodeID
                copies[allocation.Name] = max(placement, copies.get(allocation.Name, placement))
                if len(self.sticky) > MOST_REMEMBERED:
                    del self.sticky[next(iter(self.sticky))]

    def remove(self, allocation: str) -> None:
        for key in self.written.pop(allocation, ()):
            del self.writers[key][allocation]
            if not self.writers[key]:
                del self.writers[key]


class StickyClaim(NamedTuple):
    """A group's unplaced copies can only go to these nodes, where it has claimed a volume."""

    volume: str
    nodes: list[str]
    command: str  # This command gives up a claim, or lists the claims if their ids are not known.
    known: bool  # Nomad listed the claims. Otherwise they are inferred from where the copies last ran.

    @property
    def rule(self) -> Rule:
        meaning = f"Its sticky volume {self.volume} is claimed on another node."
        return Rule("${node.unique.id}", "set_contains_any", ",".join(self.nodes), meaning)

    def evidence(self, names: list[str]) -> Evidence:
        text = f"Its sticky volume {self.volume} is claimed on {listed(names)}, so no other node will do."
        return Evidence("known" if self.known else "inferred", text)

    def explanation(self, states: dict[str, str]) -> Explanation:
        """Takes the names and states of the claimed nodes, none of which takes work."""
        where = listed([f"{name}, which is {state}" for name, state in states.items()])
        summary = (
            f"Every node that could hold it is unavailable: its sticky volume {self.volume} is claimed on {where}."
        )
        advice = f"Bring {listed(states, joint='or')} back. To start elsewhere without its data, run: {self.command}"
        return Explanation(Reason.NODES_UNAVAILABLE, Verdict.NEEDS_ACTION, summary, advice)


class VolumeResolver:
    """Looks into one group's volumes, and notes the lookups that would tell more. Those need `host-volume-read`."""

    def __init__(self, job: JobState, group: GroupState, index: VolumeIndex, answers: Mapping[Lookup, Any]) -> None:
        self.job, self.group, self.index, self.answers = job, group, index, answers
        self.namespace = job.key[0]
        self.refusals = (group.placement_failure and group.placement_failure.metric.ConstraintFiltered) or {}
        self.lookups: list[Lookup] = []
        self.holders: tuple[WorkKey, ...] = ()

    def look_up(self, path: str, kind: Any, job: str = "") -> Any:
        self.lookups.append(lookup := Lookup(path, kind, self.namespace, job))
        return self.answers.get(lookup)

    def sticky_claim(self) -> StickyClaim | None:
        request = next((request for request in requests_of(self.group) if request.Sticky), None)
        if request is None or HOST_REFUSAL not in self.refusals:
            return None
        volumes, wanted = self.index.nodes.get(request.Source, {}), self.group.wanted.values()
        claims = self.look_up("volumes/claims", list[wire.VolumeClaim], self.job.key[1])
        if known := isinstance(claims, list):
            ids = {claim.VolumeID: claim.ID for claim in claims if claim.TaskGroupName == self.group.work.name}
            nodes = sorted({node for node, volume in volumes.items() if volume in ids} - {a.NodeID for a in wanted})
        else:
            copies, running = self.index.sticky.get(self.group.work, {}), {allocation.Name for allocation in wanted}
            nodes = sorted({node for name, (_, node) in copies.items() if name not in running and volumes.get(node)})
        if not nodes:
            return None
        delete = f"nomad volume claim delete{self.job.namespace_flag}"
        command = f"{delete} {ids[volumes[nodes[0]]]}" if known else f"{delete} ID (see nomad volume claim list)"
        return StickyClaim(request.Source, nodes, f"{command}, and then {self.job.command('eval')}", known)

    def explanation(self) -> Explanation | None:
        """Returns why Nomad refuses a volume on nodes that seem to fit, if that is why it refuses the group."""
        for request in requests_of(self.group):
            explain = self.csi_volume if request.Type == "csi" else self.host_volume
            for name in self.names_for(request):
                if found := explain(request, name):
                    return found
        return None

    def names_for(self, request: wire.Volume) -> Iterator[str]:
        if not (request.PerAlloc and self.group.spec):
            yield request.Source
            return
        placed = {index_of(allocation) for allocation in self.group.wanted.values()}
        placed |= {"[" + name.rpartition("[")[2] for name in self.group.finished}
        indexes = (f"[{number}]" for number in range(min(self.group.spec.Count, MOST_COPIES)))
        # Nomad gives up on a group at the first copy that it cannot place.
        yield request.Source + next((index for index in indexes if index not in placed), "[0]")

    def host_volume(self, request: wire.Volume, name: str) -> Explanation | None:
        if HOST_REFUSAL not in self.refusals:
            return None
        if not (volumes := self.index.nodes.get(name)):
            return refusal(f"no node has the host volume {name}", "Create it with: nomad volume create")
        mode = request.AccessMode or ("single-node-reader-only" if request.ReadOnly else "single-node-writer")
        attachment = request.AttachmentMode or "file-system"
        writers = self.index.writers.get((self.namespace, False, name), {}).values()
        free = volumes.keys() - {w.latest.NodeID for w in writers if mode == "single-node-single-writer"}
        if not free:
            return self.in_use(f"host volume {name}", list(writers))
        ids = sorted(volumes[node] for node in free)[:MOST_EXAMINED]
        if not all(ids):
            return None  # A static volume is refused only for being read-only, which its node shows.
        found = [self.look_up(f"volume/host/{quote(key, safe='')}", wire.HostVolume) for key in ids]
        status = f"nomad volume status -type host{self.job.namespace_flag} {ids[0]}"
        if None in found:
            return refusal(
                f"Nomad refuses the host volume {name}, which must be ready, belong to the job's namespace, and "
                f"have the capability {mode} with {attachment}",
                f"See which it lacks with: {status}",
            )
        ours = [volume for volume in found if volume != NOT_FOUND]
        if not ours:
            advice = f"Create it in namespace {self.namespace}, or run the job in the volume's."
            return refusal(f"the host volume {name} belongs to another namespace", advice)
        if not (ready := [volume for volume in ours if volume.State == "ready"]):
            return refusal(f"the host volume {name} is {ours[0].State}, not ready", f"See why with: {status}")
        offered = {(c.AccessMode, c.AttachmentMode) for volume in ready for c in volume.RequestedCapabilities or ()}
        if (mode, attachment) in offered:
            return None
        has = listed(sorted(" with ".join(capability) for capability in offered)) or "no capability"
        advice = "Change the job's access_mode and attachment_mode, or add that capability to the volume."
        return refusal(f"it asks for the host volume {name} as {mode} with {attachment}, which offers {has}", advice)

    def csi_volume(self, _: wire.Volume, name: str) -> Explanation | None:
        if f"missing CSI Volume {name}" in self.refusals:
            problem = f"Nomad reported that the CSI volume {name} is not registered in namespace {self.namespace}"
            return refusal(problem, "Correct its name, or run nomad volume create or nomad volume register.")
        taken = f"CSI volume {name} has exhausted its available writer claims"
        if not any(text.startswith(taken) for text in self.refusals):
            return None
        writers = self.index.writers.get((self.namespace, True, name), {}).values()
        if others := [writer for writer in writers if writer.job is not self.job]:
            return self.in_use(f"CSI volume {name}", others)
        advice = f"If the claim is not released soon, run: nomad volume detach{self.job.namespace_flag} {name} NODE"
        problem = f"Nomad reported that the CSI volume {name} is claimed, though no running copy is seen to write to it"
        return refusal(problem, advice, Verdict.UNKNOWN)

    def in_use(self, volume: str, writers: list[AllocationState]) -> Explanation:
        """Names the writers, which are in the job's own namespace because a volume belongs to one."""
        self.holders = tuple(dict.fromkeys(writer.group.work for writer in writers))
        jobs = listed(list(dict.fromkeys(work.job for work in self.holders)))
        problem = f"the {volume} allows one writer, and the job {jobs} has it"
        if all(writer.claim.kind == SERVICE and writer.latest.DesiredStatus == "run" for writer in writers):
            return refusal(problem, "Stop that writer, or use another volume.")
        return refusal(problem, "It can start once that writer has ended and released the volume.", Verdict.UNKNOWN)


def refusal(problem: str, advice: str, verdict: Verdict = Verdict.NEEDS_ACTION) -> Explanation:
    return Explanation(Reason.CONSTRAINT, verdict, f"No node can mount its volume: {problem}.", advice)

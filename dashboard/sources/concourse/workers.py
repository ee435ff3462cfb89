"""Describes workers as nodes, and works out which of them could take a step."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dashboard import facts
from dashboard.facts import READY, Evidence, Need, Rule, Shape
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.dialect import CONCOURSE_DIALECT
from dashboard.sources.concourse.pipelines import Tags
from dashboard.wording import counted, listed

DEMANDED = re.compile(r"(resource type|platform|tag) '([^']*)'")
# Other errors can wrap this one of Concourse's, and a script's own output can have the same two words.
NO_WORKERS = re.compile(r"(?:^|[:*] |\()no workers(?: satisfying: |\)?$)")
LEAK = "The slot has leaked, or belongs to a deleted pipeline's build. Recreating the worker resets the count."
HIDDEN = "The rest may belong to teams that whywait cannot see, or the count has leaked; only an admin can tell."


class WorkerRequirements(NamedTuple):
    """These fields say what a step asks of a worker. An empty part is not known, or not asked."""

    team: str
    tags: Tags = None
    platform: str = ""
    type: str = ""
    is_task: bool = False

    @property
    def unknown(self) -> list[str]:
        """Lists the worker attributes for which Concourse does not show what the step asks."""
        return ["tags"] * (self.tags is None) + ["platform"] * (self.is_task and not self.platform)


class WorkerMatch(NamedTuple):
    need: Need
    workers: list[wire.Worker]
    passed_over: list[wire.Worker]  # These shared workers match, but yield to the team's own.
    pool: str
    sure: bool  # This is false when the workers differ in something that is unknown of the step.


def pool_of(worker: wire.Worker) -> str:
    """Returns a pool name such as `linux`, `linux+gpu` or `payments:linux+gpu`."""
    return (f"{worker.team}:" if worker.team else "") + "+".join([worker.platform, *sorted(worker.tags or ())])


def attributes_of(worker: wire.Worker) -> dict[str, str]:
    tags = sorted(worker.tags or ())
    return (
        {"platform": worker.platform, "team": worker.team, "tags": ",".join(tags), "version": worker.version}
        | {f"tag.{tag}": "true" for tag in tags}
        | {f"type.{offered.type}": "true" for offered in worker.resource_types or ()}
    )


class Fleet:
    """A fleet is one reading of Concourse's list of workers."""

    def __init__(
        self,
        workers: Sequence[wire.Worker],
        unaccounted: Mapping[str, int],
        missing: frozenset[str],
        protocol: str,
        *,
        admin: bool,
    ) -> None:
        self.workers = {worker.name: worker for worker in sorted(workers, key=lambda worker: worker.name)}
        # This says how far each worker's `active_tasks` stays above the tasks seen on it.
        self.unaccounted = unaccounted
        self.missing = missing  # These workers have steps and are not listed.
        self.protocol = protocol
        self.admin = admin
        self.attributes = {worker.name: attributes_of(worker) for worker in workers}
        self.any_stalled = any(worker.state == "stalled" for worker in workers)
        self.any_running = any(worker.state == "running" for worker in workers)
        self.matches: dict[WorkerRequirements, WorkerMatch] = {}

    def same_as(self, other: "Fleet") -> bool:
        return (self.workers, self.unaccounted, self.missing) == (other.workers, other.unaccounted, other.missing)

    def node(self, name: str, time: float) -> facts.Node:
        worker = self.workers[name]
        state = READY if worker.state == "running" else worker.state
        shape, booted_at = Shape(attributes=self.attributes[name]), max(worker.start_time, 0) or None
        return facts.Node(name, name, time, pool_of(worker), state, shape, booted_at=booted_at, notes=self.notes(name))

    def notes(self, name: str) -> tuple[Evidence, ...]:
        if not (extra := self.unaccounted.get(name)):
            return ()
        count = f"Concourse's active_tasks for {name} stays {extra:,} above the tasks seen running there."
        return (Evidence("inferred", f"{count} {LEAK if self.admin else HIDDEN}"),)

    def match(self, required: WorkerRequirements) -> WorkerMatch:
        if required not in self.matches:
            self.matches[required] = self.find_match(required)
        return self.matches[required]

    def find_match(self, required: WorkerRequirements) -> WorkerMatch:
        asked = list(self.rules_for(required))
        for attribute in required.unknown if required.is_task else ():
            asked += self.rules_excluding_idle(attribute, self.running(asked))
        workers, shared = self.running(asked), []
        sure = all(len({self.attributes[w.name][attribute] for w in workers}) <= 1 for attribute in required.unknown)
        if sure and (own := [worker for worker in workers if worker.team]):
            meaning = f"It is shared, and team {required.team} uses only its own workers while one of them matches."
            asked.append(Rule("${team}", "!=", "", meaning))
            workers, shared = own, [worker for worker in workers if not worker.team]
        limits = "tasks, containers or volumes" if required.is_task else "containers or volumes"
        refusal = f"{'It' if sure else 'If it matches, it'} is at Concourse's limit of {limits}."
        need = Need(rules=tuple(asked), refusal=refusal, inferred=True)
        pools = Counter(map(pool_of, workers)).most_common(1)
        return WorkerMatch(need, workers, shared, pools[0][0] if pools else "", sure)

    def rules_excluding_idle(self, attribute: str, workers: Sequence[wire.Worker]) -> list[Rule]:
        """Returns rules that exclude idle kinds of worker.

        Tasks are counted only under a limit of tasks, which a worker that has none cannot have reached.
        """
        busy = {self.attributes[worker.name][attribute] for worker in workers if worker.active_tasks > 0}
        idle = {self.attributes[worker.name][attribute] for worker in workers} - busy
        other = "other tags" if attribute == "tags" else "another platform"
        meaning = f"It has no task and yet is passed over, so the step probably asks for {other}."
        return [Rule(f"${{{attribute}}}", "!=", value, meaning) for value in sorted(idle)] if busy else []

    def running(self, asked: Sequence[Rule]) -> list[wire.Worker]:
        return [worker for worker in self.meeting(asked) if worker.state == "running"]

    def meeting(self, asked: Sequence[Rule]) -> list[wire.Worker]:
        attributes = self.attributes
        return [
            w for w in self.workers.values() if all(CONCOURSE_DIALECT.holds(rule, attributes[w.name]) for rule in asked)
        ]

    def rules_for(self, required: WorkerRequirements) -> Iterator[Rule]:
        # The empty member stands for a shared worker.
        yield Rule(
            "${team}", "set_contains_any", f"{required.team},", f"It belongs to a team other than {required.team}."
        )
        if required.platform:
            yield Rule("${platform}", "=", required.platform, f"Its platform is not {required.platform}.")
        if required.type:
            yield Rule(f"${{type.{required.type}}}", "is_set", meaning=f"It lacks the resource type {required.type}.")
        for tag in required.tags or ():
            yield Rule(f"${{tag.{tag}}}", "is_set", meaning=f"It lacks the tag {tag}.")
        if required.tags == ():
            yield Rule("${tags}", "=", "", "It has tags, and a tagged worker never takes a step that has none.")
        if major := re.match(r"[0-9]{1,9}", self.protocol):
            meaning = f"Its version does not go with the web node's, which asks for {self.protocol}."
            yield Rule("${version}", "version", f">= {self.protocol}, < {int(major[0]) + 1}", meaning)

    def explain_no_workers(self, team: str, message: str) -> str:
        """Says why Concourse reported "no workers satisfying", going by the present workers.

        It is empty if they do not show it.
        """
        parts = DEMANDED.findall(message)
        single = dict(parts)
        tags = tuple(value for kind, value in parts if kind == "tag")
        required = WorkerRequirements(team, tags, single.get("platform", ""), single.get("resource type", ""))
        ours, *others = self.rules_for(required)
        matching = self.meeting([ours, *others])
        if not parts or any(worker.state == "running" for worker in matching):
            return ""
        if matching:
            states = listed([f"{worker.name} is {worker.state}" for worker in matching])
            return f"of the workers with {listed([' '.join(part) for part in parts], 6)}, {states}"
        has = {
            " ".join(part): Rule("${platform}", "=", part[1])
            if part[0] == "platform"
            else Rule(f"${{{'tag' if part[0] == 'tag' else 'type'}.{part[1]}}}", "is_set")
            for part in parts
        }
        if absent := [label for label, rule in has.items() if not self.meeting([ours, rule])]:
            return f"no worker that team {team} may use has {listed(absent, 6, 'or')}"
        if not (near := self.meeting([ours, *has.values()])):
            return f"no one worker has {listed(list(has), 6)} together"
        if not tags and all(worker.tags for worker in near):
            return f"the step has no tags, and every worker with {listed(list(has))} takes only tagged steps"
        return f"the version of {counted(len(near), 'matching worker')} does not go with the web node's"

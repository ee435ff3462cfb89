"""Works out what a job that has not been submitted would ask for, with all that Nomad adds when it registers one."""

from collections.abc import Iterator
from typing import Any

import httpx
import msgspec
from msgspec.structs import replace

from dashboard.client import job_file
from dashboard.client.job_file import BadJob, JobBlock
from dashboard.client.job_parts import GATE
from dashboard.facts import Rule
from dashboard.sources.base import GroupRequest, InvalidJob, JobRequest, JobText, Refused, Settings, Unreachable
from dashboard.sources.nomad import hcl_variables, wire
from dashboard.sources.nomad.api import connection_errors
from dashboard.sources.nomad.http import client_options
from dashboard.sources.nomad.jobs import PER_NODE
from dashboard.sources.nomad.needs import KINDS, need_of
from dashboard.sources.nomad.scheduling import preemption_of
from dashboard.wording import clipped

DEFAULT_CPU, DEFAULT_MEMORY, DEFAULT_DISK, DEFAULT_PRIORITY = 100, 300, 300, 50
PROXY_CPU, PROXY_MEMORY = 250, 128
MOST_ITEMS = 500
CNI_PLUGINS = ("bridge", "firewall", "host-local", "loopback", "portmap")


def is_nomad_job(text: str) -> bool:
    return not job_file.is_manifest(text)


def read_job(settings: Settings, text: JobText) -> JobRequest:
    content = text.content.removeprefix("\ufeff")
    if not content.strip():
        raise InvalidJob("The job is empty.")
    if job_file.is_manifest(content):
        raise InvalidJob("This is a Kubernetes manifest, and the source takes Nomad jobs.")
    is_json = content.lstrip()[0] in "{["
    data = content.encode() if is_json else parsed_by_nomad(settings, text._replace(content=content))
    try:
        document, job = job_file.read(data, "The job")
        job_file.written(document)  # This refuses text that is not valid Unicode.
        return request_of(job, text.namespace)
    except BadJob as error:
        raise InvalidJob(str(error)) from None


def parsed_by_nomad(settings: Settings, text: JobText) -> bytes:
    if not settings.address:
        raise InvalidJob("This source has no Nomad to parse HCL. Give the JSON from `nomad job run -output FILE`.")
    body = {"JobHCL": text.content, "Variables": hcl_variables.merged(text.variable_files, text.variables)}
    params = {"namespace": text.namespace or settings.options.get("namespace") or "default"}
    with connection_errors(settings.address), httpx.Client(**client_options(settings, httpx.HTTPTransport)) as client:
        reply = client.post("/v1/jobs/parse", json=body, params=params)
    if reply.status_code == 400:
        raise InvalidJob(f"Nomad cannot parse it: {clipped(reply.text.strip(), 2000)}")
    if reply.status_code == 403:
        raise Refused(
            "The source's ACL token lacks parse-job. Grant it, or give the JSON from `nomad job run -output`."
        )
    if not reply.is_success:
        raise Unreachable(f"Nomad answered {reply.status_code} when it was asked to parse the job.")
    return reply.content


def request_of(job: JobBlock, namespace: str) -> JobRequest:
    name, kind = label(job, "ID") or label(job, "Name"), job.text("Type") or "service"
    if not name:
        raise BadJob("The job has no ID.")
    if kind not in KINDS:
        raise BadJob(f"Type must be one of {', '.join(KINDS)}.")
    spec = wire.Job(
        ID=name,
        Namespace=label(job, "Namespace") or namespace or "default",
        Type=kind,
        Priority=amount(job, "Priority", 0) or DEFAULT_PRIORITY,
        NodePool=label(job, "NodePool"),
        Datacenters=converted(job, "Datacenters", list[str]),
        Constraints=constraints_of(job),
    )
    canaries = amount(job.block("Update"), "Canary", 0)
    groups = [group_request(spec, group, canaries) for group in limited(job, "TaskGroups")]
    if len({group.name for group in groups}) < len(groups):
        raise BadJob("Two groups have the same Name.")
    launches = job.get("Periodic", dict) is not None or job.get("ParameterizedJob", dict) is not None
    return JobRequest(spec.Namespace, name, tuple(groups), launches_others=launches)


def group_request(spec: wire.Job, group: JobBlock, job_canaries: int) -> GroupRequest:
    for required in ("Name", "Tasks"):
        if not group.fields.get(group.spelling(required)):
            raise BadJob(f"{group.path}{required} is missing.")
    tasks, volumes = group.blocks("Tasks"), converted(group, "Volumes", dict[str, dict[str, Any]]) or {}
    described = wire.Group(
        Name=label(group, "Name"),
        Tasks=[*map(task_of, tasks), *proxy_tasks(group)],
        Constraints=constraints_of(group),
        Networks=networks_of(group),
        Volumes={name: volume_of(JobBlock(fields, f"{group.path}Volumes.{name}.")) for name, fields in volumes.items()},
        EphemeralDisk=wire.GroupDisk(amount(group.block("EphemeralDisk"), "SizeMB", DEFAULT_DISK)),
    )
    need = replace(need_of(spec, described), preemption=preemption_of(spec.Type, spec.Priority or 0, None))
    canaries = amount(group.block("Update"), "Canary", job_canaries)
    return GroupRequest(
        described.Name,
        replace(need, rules=tuple(dict.fromkeys([*need.rules, *implied_rules(group)]))),
        copies=amount(group, "Count", amount(group.block("Scaling"), "Min", 1)),
        kind=KINDS[spec.Type],
        per_node=spec.Type in PER_NODE,
        canaries=canaries if spec.Type == "service" else 0,
        gated=any(task.text("Name") == GATE for task in tasks),
    )


def amount(block: JobBlock, name: str, default: int) -> int:
    value: int | None = block.get(name, int)
    if value is not None and not 0 <= value < 2**31:
        raise BadJob(f"{block.path}{name} must be from 0 to {2**31 - 1:,}.")
    return default if value is None else value


def converted(block: JobBlock, name: str, kind: Any) -> Any:
    try:
        return msgspec.convert(block.fields.get(block.spelling(name)), kind | None)
    except msgspec.ValidationError as error:
        raise BadJob(f"{block.path}{name} is not valid: {error}.") from None


def label(block: JobBlock, name: str) -> str:
    return converted(block, name, wire.Label) or ""


def limited(block: JobBlock, name: str) -> list[JobBlock]:
    if len(items := block.blocks(name)) > MOST_ITEMS:
        raise BadJob(f"{block.path}{name} has more than {MOST_ITEMS} entries, which is too many to check.")
    return items


def flag(block: JobBlock, name: str) -> bool:
    return bool(converted(block, name, bool))


def constraints_of(block: JobBlock) -> list[wire.Constraint]:
    rules = limited(block, "Constraints")
    return [wire.Constraint(rule.text("LTarget"), rule.text("Operand") or "=", rule.text("RTarget")) for rule in rules]


def volume_of(volume: JobBlock) -> wire.Volume:
    return wire.Volume(volume.text("Type"), volume.text("Source"), flag(volume, "ReadOnly"), flag(volume, "PerAlloc"))


def networks_of(block: JobBlock) -> list[wire.Network]:
    def ports(network: JobBlock, name: str) -> list[wire.StaticPort]:
        return [
            wire.StaticPort(amount(port, "Value", 0), "", port.text("HostNetwork"), flag(port, "IgnoreCollision"))
            for port in limited(network, name)
        ]

    return [
        wire.Network(each.text("Mode"), "", ports(each, "ReservedPorts"), ports(each, "DynamicPorts"))
        for each in block.blocks("Networks")
    ]


def resources_of(block: JobBlock, cpu: int, memory: int) -> wire.RequestedResources:
    devices = [
        wire.RequestedDevice(device.text("Name"), amount(device, "Count", 1), constraints_of(device))
        for device in limited(block, "Devices")
    ]
    return wire.RequestedResources(
        CPU=amount(block, "CPU", 0) or cpu,
        Cores=amount(block, "Cores", 0),
        MemoryMB=amount(block, "MemoryMB", 0) or memory,
        SecretsMB=amount(block, "SecretsMB", 0),
        Networks=networks_of(block),
        Devices=devices,
    )


def task_of(task: JobBlock) -> wire.Task:
    if not task.text("Driver"):
        raise BadJob(f"{task.path}Driver is missing.")
    stage = task.block("Lifecycle")
    return wire.Task(
        Name=task.text("Name"),
        Driver=task.text("Driver"),
        Constraints=constraints_of(task),
        Resources=resources_of(task.block("Resources"), DEFAULT_CPU, DEFAULT_MEMORY),
        lifecycle=wire.Lifecycle(stage.text("Hook"), flag(stage, "Sidecar")) if stage.text("Hook") else None,
    )


def proxy_tasks(group: JobBlock) -> Iterator[wire.Task]:
    """Yields the Envoy task that Nomad adds for each Connect sidecar or gateway."""
    for connect in (service.block("Connect") for service in group.blocks("Services")):
        sidecar = connect.get("SidecarService", dict) is not None
        if sidecar or connect.get("Gateway", dict) is not None:
            stated = connect.block("SidecarTask")
            yield wire.Task(
                Name="proxy",
                Driver=stated.text("Driver") or "docker",
                Resources=resources_of(stated.block("Resources"), PROXY_CPU, PROXY_MEMORY),
                lifecycle=wire.Lifecycle("prestart", Sidecar=True) if sidecar else None,
            )


def implied_rules(group: JobBlock) -> Iterator[Rule]:
    """Yields the constraints that Nomad adds for the blocks that a group uses."""
    tasks = group.blocks("Tasks")
    if any(task.get("Vault", dict) is not None for task in tasks):
        yield Rule("${attr.vault.version}", "semver", ">= 0.6.1")
    for service in (service for owner in (group, *tasks) for service in owner.blocks("Services")):
        if service.text("Provider") == "nomad":
            yield Rule("${attr.nomad.service_discovery}", "=", "true")
        else:
            yield Rule("${attr.consul.version}", "semver", ">= 1.8.0")
    if any(proxy_tasks(group)):
        yield Rule("${attr.consul.grpc}", ">", "0")
    reloaders = [block for task in tasks for block in (task.block("Vault"), *task.blocks("Templates"))]
    signals = {block.text("ChangeSignal").upper() for block in reloaders if block.text("ChangeMode") == "signal"}
    if signals := (signals | {task.text("KillSignal") for task in tasks}) - {""}:
        yield Rule("${attr.os.signals}", "set_contains", ",".join(sorted(signals)))
    if any(network.text("Mode") == "bridge" for network in group.blocks("Networks")):
        for plugin in CNI_PLUGINS:
            yield Rule(f"${{attr.plugins.cni.version.{plugin}}}", "semver", ">= 0.4.0")

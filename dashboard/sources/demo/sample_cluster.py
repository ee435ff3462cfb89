"""Describes the demo's nodes and jobs as Nomad's objects."""

from typing import Any, NamedTuple

from dashboard.sources.nomad import wire


class SampleBuild(NamedTuple):
    job: str
    cpu: int
    memory: int
    runs_for: float
    failure_rate: float  # A run fails with this probability.
    log: str


BUILDS = (
    SampleBuild(
        "unit-tests",
        2000,
        2048,
        110,
        0.03,
        "\x1b[32m.......\x1b[31mF\nFAILED\x1b[0m test_coupon: assert 1799 == 1800\n",
    ),
    SampleBuild(
        "compile", 4000, 4096, 170, 0.01, "linking storefront\n\x1b[1;31merror\x1b[0m: undefined symbol: checkout_v2\n"
    ),
    SampleBuild("browser-tests", 3000, 6144, 260, 0.04, "opening 12 browsers\nKilled\n"),
    SampleBuild("lint", 1000, 1024, 40, 0.0, ""),
)
RELEASE = SampleBuild("release", 500, 512, 70, 0.0, "")
REINDEX = SampleBuild("reindex", 2000, 3072, 700, 0.0, "")
CAPPED = {"whywait.max_starting": "2"}
CRASH = SampleBuild(
    "payments-sync", 200, 256, 25, 1.0, "connecting to ledger-db:5432\n\x1b[31mfatal\x1b[0m: connection refused\n"
)


def node(name: str, pool: str, cpu: int, memory: int, **meta: str) -> wire.NomadNode:
    resources = wire.NodeCapacity(
        wire.CpuResources(cpu),
        wire.MemoryResources(memory),
        wire.DiskResources(200_000),
        NodeNetworks=[wire.NodeNetwork([wire.Address("default", f"{name}.invalid")])],
    )
    return wire.NomadNode(
        name,
        name,
        "dc1",
        pool,
        Status="ready",
        Attributes={"kernel.name": "linux", "cpu.arch": "amd64"},
        Meta=meta,
        Drivers={"docker": wire.Driver(True, True)},
        NodeResources=resources,
    )


def nodes() -> list[wire.NomadNode]:
    return [
        *(node(f"build-{number}", "builds", 12_000, 16_384, **CAPPED) for number in range(1, 5)),
        node("deploy-1", "releases", 4000, 4096, **{"whywait.max_active": "1"}),
        node("app-1", "default", 8000, 16_384, region="eu-west"),
        node("app-2", "default", 8000, 8192, region="eu-west"),
    ]


def job(name: str, cpu: int, memory: int, count: int = 1, group: Any = None, **more: Any) -> wire.Job:
    task = wire.Task("main", "docker", Resources=wire.RequestedResources(CPU=cpu, MemoryMB=memory))
    groups = [wire.Group("main", count, [task], EphemeralDisk=wire.GroupDisk(300), **(group or {}))]
    more.setdefault("Type", "service")
    return wire.Job(name, Status="running", TaskGroups=groups, **more)


def dispatched(build: SampleBuild, suffix: str) -> wire.Job:
    pool = "releases" if build is RELEASE else "builds"
    return job(
        f"{build.job}/dispatch-{suffix}", build.cpu, build.memory, Type="batch", NodePool=pool, ParentID=build.job
    )


def reindex(submitted_at: int) -> wire.Job:
    """Returns the batch job that fills the build pool during the demo's incident."""
    return job(
        REINDEX.job,
        REINDEX.cpu,
        REINDEX.memory,
        16,
        Type="batch",
        NodePool="builds",
        Version=7,
        SubmitTime=submitted_at,
    )


def services() -> list[wire.Job]:
    """Returns the demo's services, most of which are stuck, each for a different reason."""
    https = wire.Network(ReservedPorts=[wire.StaticPort(443)])
    return [
        job("storefront", 500, 1024, 3),
        job("edge-proxy", 300, 256, 3, {"Networks": [https]}),
        job("search-indexer", 4000, 24_576),
        job("nightly-report", 500, 512, Constraints=[wire.Constraint("${meta.regoin}", "=", "eu-west")]),
        job("billing-worker", 300, 512),
        job("train-ranker", 8000, 8192, 2, NodePool="gpu"),
        job(CRASH.job, CRASH.cpu, CRASH.memory),
    ]


BLOCKED_TEMPLATES = {"billing-worker": "Missing: nomad.var.block(nomad/jobs/billing-worker@default.global)"}
CANARY = wire.Deployment(
    "5d1c7a90",
    "storefront",
    Status="running",
    StatusDescription="Deployment is running but requires manual promotion",
    TaskGroups={"main": wire.GroupDeployment(DesiredTotal=3, DesiredCanaries=1, PlacedAllocs=1, HealthyAllocs=1)},
)

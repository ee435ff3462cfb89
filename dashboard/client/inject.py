"""`whywait inject` adds the gate, steering and log keeping to a Nomad job."""

import os
import re
import sys
from collections.abc import Iterator
from urllib.parse import quote

import click
import httpx

from dashboard.client import job_file, job_parts, server
from dashboard.client.job_file import BadJob, JobBlock
from dashboard.client.job_parts import GATE, KEEP_LOGS, SECOND, TaskDriver
from dashboard.wording import clipped, duration, listed, printable

NOMAD_DEFAULTS = {"HealthyDeadline": 300, "ProgressDeadline": 600, "MinHealthyTime": 10}
SECONDS = click.IntRange(1, 365 * 86400)


@click.command()
@click.option("--gate", is_flag=True, help="Make each allocation wait at whywait's gate before it starts.")
@click.option("--avoid-busy", is_flag=True, help="Prefer nodes that whywait has not marked busy.")
@click.option("--keep-logs", is_flag=True, help="Keep a failed task's logs on its node until whywait has them.")
@click.option("--source", default="nomad", show_default=True, help="The cluster's name in whywait.")
@click.option("--max-wait", type=SECONDS, metavar="SECONDS", help="Open the gate after this long at the latest.")
@click.option(
    "--retry-for",
    type=SECONDS,
    metavar="SECONDS",
    default=20,
    help="Open the gate once whywait has failed to answer for this long.  [default: 20]",
)
@click.option(
    "--driver", type=click.Choice(job_parts.DRIVERS), help="Run the added tasks with this driver.  [default: raw_exec]"
)
@click.option(
    "--image",
    metavar="IMAGE",
    help=f"For docker and podman, an image that has /bin/sh and curl.  [default: {job_parts.IMAGE}]",
)
def inject(
    gate: bool,
    avoid_busy: bool,
    keep_logs: bool,
    source: str,
    max_wait: int | None,
    retry_for: int,
    driver: str | None,
    image: str | None,
) -> None:
    """Add the gate, steering or log keeping to a Nomad job's JSON.

    \b
    nomad job run -output job.hcl | whywait inject --gate | nomad job run -json -

    WHYWAIT_URL is the address at which Nomad's clients reach whywait.
    """
    if not (gate or avoid_busy or keep_logs):
        raise click.UsageError("Choose at least one of --gate, --avoid-busy and --keep-logs.")
    if driver and not (gate or keep_logs):
        raise click.UsageError("--driver is for the tasks of --gate and --keep-logs, and --avoid-busy adds none.")
    task_driver = driver_of(driver, image)
    if sys.stdin.isatty():
        raise click.UsageError(f"Pipe a job's JSON in. {job_file.HINT}")
    url = gate_url(source) if gate else None
    warnings: list[str] = []
    if url and not os.environ.get("WHYWAIT_URL", "").strip():
        warnings.append(f"WHYWAIT_URL is not set, so each node will look for whywait at its own {server.DEFAULT_URL}.")
    try:
        document, job = job_file.read(sys.stdin.buffer.read(job_file.LARGEST + 1))
        if avoid_busy:
            warnings += add_affinity(job)
        for group in job.blocks("TaskGroups") if gate or keep_logs else []:
            group_warnings = add_tasks(job, group, url, max_wait, retry_for, keep_logs, task_driver)
            warnings += [f'Group "{clipped(group.text("Name"), 100)}" {warning}' for warning in group_warnings]
        result = job_file.written(document)
    except BadJob as error:
        raise click.ClickException(printable(str(error))) from None
    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    click.echo(result)


def driver_of(name: str | None, image: str | None) -> TaskDriver:
    driver = TaskDriver(name) if name else TaskDriver()
    if image is None:
        return driver
    if not driver.uses_container:
        raise click.UsageError("--image needs --driver docker or --driver podman.")
    if not re.fullmatch(r"[\w\[][\w.:/@\[\]-]*", image.strip(), re.ASCII):
        raise click.BadParameter(f"It must be an image's name, such as {job_parts.IMAGE}.", param_hint="--image")
    return driver._replace(image=image.strip())


def gate_url(source: str) -> str:
    """Returns the gate's URL, percent-encoded so that nothing in it means anything to Nomad's interpolation."""
    if not source.strip(". "):
        raise click.BadParameter("It must be the name of a source.", param_hint="--source")
    try:
        base, name = httpx.URL(server.address()), quote(source.strip(), safe="")
    except (httpx.InvalidURL, UnicodeError) as error:
        raise click.ClickException(f"WHYWAIT_URL and --source make no address: {printable(str(error))}") from None
    host = base.netloc.decode()
    if base.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:\[\]-]+", host):
        raise click.ClickException("WHYWAIT_URL must be an address such as https://whywait.example.com.")
    if base.userinfo or base.query or base.fragment:
        raise click.ClickException("WHYWAIT_URL is written into the job, so it can have no password, ? or #.")
    return f"{base.scheme}://{host}{quote(base.path.rstrip('/'))}/api/v1/gate/nomad/{name}/"


def add_affinity(job: JobBlock) -> Iterator[str]:
    if job.text("Type") in ("system", "sysbatch"):
        yield f"A {job.text('Type')} job runs on every node and Nomad rejects its affinities, so none was added."
    else:
        job.put("Affinities", job_parts.busy_affinity(), identified_by="LTarget")


def add_tasks(
    job: JobBlock,
    group: JobBlock,
    url: str | None,
    max_wait: int | None,
    retry_for: int,
    keep_logs: bool,
    driver: TaskDriver,
) -> Iterator[str]:
    """Yields what the user should know about the group."""
    own = own_tasks(group)
    if on_windows(job, group, *own):
        yield "runs on Windows, which has no /bin/sh, so no task was added."
        return
    if all(task.text("Driver") != driver.name for task in own):
        usable = [name for task in own if (name := task.text("Driver")) in job_parts.DRIVERS]
        hint = f" To avoid that, use --driver {usable[0]}." if usable else ""
        yield f"can now be placed only on nodes that have the {driver.name} driver enabled.{hint}"
    if url:
        safe = safe_wait(job, group)
        if safe and (not max_wait or safe < max_wait):
            max_wait = safe
            yield (
                f"waits at most {duration(safe)} and then starts whatever the limit, since Nomad counts the wait "
                "against its health deadlines. To let it wait longer, raise them in its update and migrate blocks."
            )
        yield from gate_warnings(group, own, url, driver)
        group.put("Tasks", job_parts.gate_task(url, max_wait or 0, retry_for, driver), identified_by="Name")
    if keep_logs:
        if silent := [task.text("Name") for task in own if task.block("LogConfig").fields.get("Disabled")]:
            yield f"has no logs to keep for {listed(silent)}: they are disabled."
        group.put("Tasks", job_parts.keep_logs_task(driver), identified_by="Name")


def hook(task: JobBlock) -> str:
    return task.block("Lifecycle").text("Hook")


def own_tasks(group: JobBlock) -> list[JobBlock]:
    hooks = {GATE: "prestart", KEEP_LOGS: "poststop"}
    tasks = group.blocks("Tasks")
    for task in tasks:
        if hooks.get(task.text("Name"), hook(task)) != hook(task):
            raise BadJob(f"{task.path}Name is {task.text('Name')}, which whywait uses for its own task. Rename it.")
    if own := [task for task in tasks if task.text("Name") not in hooks]:
        return own
    raise BadJob(f"{group.path}Tasks is empty.")


def on_windows(*blocks: JobBlock) -> bool:
    return any(
        rule.text("LTarget") == "${attr.kernel.name}"
        and rule.text("Operand") in ("", "=", "==", "is")
        and rule.text("RTarget") == "windows"
        for block in blocks
        for rule in block.blocks("Constraints")
    )


def safe_wait(job: JobBlock, group: JobBlock) -> int | None:
    """Returns half the time that an allocation has to become healthy.

    The other half is left for pulling and booting.
    """
    if job.text("Type") in ("batch", "sysbatch"):
        return None

    def seconds(block: str, name: str) -> float:
        stated = (owner.block(block).get(name, int) for owner in (group, job))
        return next((min(max(ns, 0), 2**63) / SECOND for ns in stated if ns is not None), NOMAD_DEFAULTS[name])

    deadlines = [("Update", "HealthyDeadline"), ("Update", "ProgressDeadline")]
    if job.text("Type") != "system":
        # This deadline applies to allocations placed outside a deployment.
        deadlines.append(("Migrate", "HealthyDeadline"))
    # A deadline of 0 means that there is none.
    spans = [limit - seconds(block, "MinHealthyTime") for block, name in deadlines if (limit := seconds(block, name))]
    return max(int(min(spans) / 2), 1) if spans else None


def gate_warnings(group: JobBlock, tasks: list[JobBlock], url: str, driver: TaskDriver) -> Iterator[str]:
    early = [task.text("Name") for task in tasks if hook(task) == "prestart"]
    if any(s.block("Connect").get("SidecarService", dict) is not None for s in group.blocks("Services")):
        early.append("the Connect proxy")
    if early:
        yield f"has prestart tasks that run beside the gate, so their downloads are not held: {listed(early)}."
    isolated = any(network.text("Mode") not in ("", "host") for network in group.blocks("Networks"))
    if (isolated or driver.uses_container) and re.fullmatch(r"localhost|127\.[\d.]+|::1", httpx.URL(url).host):
        where = "has a network of its own" if isolated else "runs the gate in a container"
        yield f"{where}, from which it cannot reach whywait on loopback. Set WHYWAIT_URL."

"""This is a Concourse resource type whose `put` takes and frees a slot at whywait's gate.

Concourse runs `check`, `in` or `out` with a JSON request on standard input. Standard output is the JSON answer, and
standard error the build's log.
"""

import json
import os
import signal
import sys
import tempfile
from contextlib import suppress
from types import FrameType
from typing import Annotated, NoReturn, TypeVar

import click
import msgspec
from msgspec import Meta, Struct

from dashboard.client.concourse_names import job_name
from dashboard.client.gate import GateError, ServerConnection, Slot
from dashboard.wording import duration, printable

T = TypeVar("T")
Seconds = Annotated[float, Meta(ge=0, le=7 * 86_400)]
Lease = Annotated[float, Meta(ge=1, le=7 * 86_400)]


class ResourceSource(Struct):
    url: Annotated[str, Meta(pattern=r"(?i)^\s*https?://")]
    token: Annotated[str, Meta(pattern=r"\S")]
    source: str = ""
    pool: str = ""
    max_wait: Seconds | None = None
    ttl: Lease | None = None
    fail_closed: bool = False
    ca_cert: str = ""


class Params(Struct, forbid_unknown_fields=True):
    action: str
    pool: str = ""
    max_wait: Seconds | None = None
    ttl: Lease | None = None


class Put(Struct):
    source: ResourceSource
    params: Params


class Keys(Struct):
    source: dict[str, object]


class Get(Struct):
    version: dict[str, str] | None = None


@click.group()
def resource() -> None:
    pass


@resource.command()
def check() -> None:
    """A slot has no versions, and must trigger nothing."""
    read(sys.stdin.buffer.read(), Get)
    click.echo("[]")


@resource.command("in")
@click.argument("folder", required=False)
def get(folder: str | None) -> None:
    """Fetches nothing. Concourse runs it after a `put` that lacks `no_get`."""
    answer(read(sys.stdin.buffer.read(), Get).version or {}, {})


@resource.command("out")
@click.argument("folder", required=False)
def put(folder: str | None) -> None:
    sent = sys.stdin.buffer.read()
    request = read(sent, Put)
    for key in sorted(read(sent, Keys).source.keys() - set(ResourceSource.__struct_fields__)):
        say(f"Warning: source.{printable(key)} is not a key of this resource, and is ignored.")
    source, params = request.source, request.params
    action = params.action.strip().lower()
    if action not in ("acquire", "release"):
        raise click.ClickException(f"params.action is {params.action!r}, and must be acquire or release.")
    slot_request = this_build() | {
        "source": source.source,
        "pool": params.pool or source.pool,
        "ttl": params.ttl or source.ttl,
    }
    slot = Slot(ServerConnection(source.url.strip(), source.token), slot_request)
    with tempfile.NamedTemporaryFile("w") as ca_file:
        if source.ca_cert:
            print(source.ca_cert, file=ca_file, flush=True)
            os.environ["SSL_CERT_FILE"] = ca_file.name
        metadata = acquire(slot, source, params) if action == "acquire" else release(slot)
    answer({"build": os.environ["BUILD_ID"], "action": action}, metadata)


def acquire(slot: Slot, source: ResourceSource, params: Params) -> dict[str, str]:
    def abort(number: int, frame: FrameType | None) -> NoReturn:
        sys.exit(128 + number)

    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, abort)
    try:
        waited = duration(slot.acquire(say, source.max_wait if params.max_wait is None else params.max_wait))
    except SystemExit:
        leave_queue(slot)
        raise
    except GateError as error:
        if not error.transient:
            leave_queue(slot)
        if source.fail_closed:
            raise click.ClickException(f"{error}.") from None
        say(f"{error}. Going on without a slot.")
        return {"slot": "bypassed", "cause": str(error)}
    say(f"Got a slot after {waited}.")
    return {"slot": "granted", "waited": waited}


def leave_queue(slot: Slot) -> None:
    with suppress(GateError):
        slot.release()


def release(slot: Slot) -> dict[str, str]:
    try:
        slot.release()
    except GateError as error:
        say(f"{error}. The slot will be freed when whywait sees the build end.")
        return {"slot": "not released", "cause": str(error)}
    say("Released the slot.")
    return {"slot": "released"}


def this_build() -> dict[str, object]:
    """Describes the build, named as whywait's Concourse connector names it. A one-off build has no pipeline or job."""
    env = os.environ
    if missing := [name for name in ("BUILD_ID", "BUILD_TEAM_NAME") if not env.get(name)]:
        raise click.ClickException(f"{missing[0]} is not set. This must run as a put step of a Concourse build.")
    try:
        variables = msgspec.json.decode(env.get("BUILD_PIPELINE_INSTANCE_VARS") or "{}", type=dict[str, object] | None)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"BUILD_PIPELINE_INSTANCE_VARS is not a JSON object: {error}") from None
    return {
        "namespace": env["BUILD_TEAM_NAME"],
        "job": job_name(env.get("BUILD_PIPELINE_NAME", ""), variables or {}, env.get("BUILD_JOB_NAME", "")),
        "name": env.get("BUILD_NAME") or env["BUILD_ID"],
        "allocation": f"build-{env['BUILD_ID']}",
    }


def read(sent: bytes, shape: type[T]) -> T:
    try:
        # Decoding is not strict, because a credential manager gives every value as a string.
        return msgspec.json.decode(sent, type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = printable(str(error)).replace("`$.", "`")
        raise click.ClickException(f"The whywait resource is not set up correctly: {cause}") from None


def answer(version: dict[str, str], metadata: dict[str, str]) -> None:
    pairs = [{"name": name, "value": value} for name, value in metadata.items()]
    click.echo(json.dumps({"version": version, "metadata": pairs}))


def say(message: str) -> None:
    click.echo(message, err=True)


if __name__ == "__main__":
    resource()

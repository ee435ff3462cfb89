"""`whywait check` says whether a job would start now, wait or never fit."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import click
import httpx
import msgspec

from dashboard.client import estimates, server
from dashboard.client.job_file import is_manifest
from dashboard.client.server import NEEDS_PERSON
from dashboard.client.why import VERDICTS, Row
from dashboard.wording import counted, printable

LARGEST = 4 * 1024 * 1024
TIMEOUT = 60


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--source", default="", help="The cluster's name in whywait, if there are several.")
@click.option("-n", "--namespace", default="", help="For a job or manifest that names none.")
@click.option("-var", "--var", "variables", multiple=True, metavar="NAME=VALUE", help="Set an HCL variable.")
@click.option(
    "-var-file",
    "--var-file",
    "variable_files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Set HCL variables from a file.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the API's answer.")
def check(
    file: BinaryIO,
    source: str,
    namespace: str,
    variables: tuple[str, ...],
    variable_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Say whether a Nomad job or a Kubernetes manifest would start now. Nothing is submitted.

    FILE may be - for standard input. It exits 3 if a group needs a person, and 1 if whywait cannot say. It asks the
    whywait at WHYWAIT_URL, with the token in WHYWAIT_TOKEN.
    """
    if not all("=" in variable for variable in variables):
        raise click.BadParameter("It must be NAME=VALUE.", param_hint="-var")
    text = decoded(file.read(LARGEST + 1), "The job")
    manifest = is_manifest(text)
    usual_namespace = "" if manifest else os.environ.get("NOMAD_NAMESPACE", "").strip("* ")
    body: Row = {"source": source, "namespace": namespace or usual_namespace, "job": text}
    if manifest or text.lstrip()[:1] in "{[":
        if variables or variable_files:
            raise click.UsageError("-var and -var-file apply only to HCL.")
    elif nomad := shutil.which("nomad"):
        # Only Nomad's command can read the files that a job includes.
        flags = [*(f"-var={each}" for each in variables), *(f"-var-file={path}" for path in variable_files)]
        flags += [f"-namespace={namespace}"] if namespace else []
        body["job"] = parsed_locally([nomad, "job", "run", "-output", *flags], getattr(file, "name", ""), text)
    else:
        body["variable_files"] = [decoded(path.read_bytes(), str(path)) for path in variable_files]
        body["variables"] = dict(variable.split("=", 1) for variable in variables)
    answer = post(body)
    click.echo(json.dumps(answer, indent=2) if as_json else "\n".join(map(printable, lines(answer))))
    if any(result["verdict"] == "needs_action" for result in answer["results"]):
        sys.exit(NEEDS_PERSON)


def decoded(data: bytes, name: str) -> str:
    if len(data) > LARGEST:
        raise click.ClickException(printable(f"{name} is larger than {LARGEST >> 20} MB."))
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise click.ClickException(printable(f"{name} is not Unicode text. Save it as UTF-8.")) from None


def parsed_locally(command: list[str], name: object, text: str) -> str:
    """Returns the job's JSON. Nomad gets a plain file by its name, so that the job's paths are relative to it."""
    path = Path(str(name))
    by_name = path.is_file() and path.read_bytes() == text.encode()
    done = subprocess.run([*command, path.absolute() if by_name else "-"], input=text.encode(), capture_output=True)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip().splitlines()
        raise click.ClickException("\n".join(printable(click.unstyle(line)) for line in complaint))
    return msgspec.json.format(done.stdout, indent=-1).decode()


def post(body: Row) -> Row:
    try:
        with server.connect(timeout=TIMEOUT) as client:
            reply = client.post("check/", content=json.dumps(body), headers={"Content-Type": "application/json"})
    except httpx.HTTPError as error:
        raise click.ClickException(printable(f"Cannot reach whywait at {server.address()}: {error}")) from None
    if not reply.is_success:
        raise click.ClickException(server.complaint(reply, most=2000))
    try:
        return dict(reply.json())
    except (ValueError, TypeError):
        raise click.ClickException(printable(f"{server.address()} does not answer as whywait does.")) from None


def lines(answer: Row) -> Iterator[str]:
    now = datetime.fromisoformat(answer["now"]).timestamp()
    for result in answer["results"]:
        verdict = VERDICTS[result["verdict"]][0] if result["reason"] else "would start now"
        copies = counted(result["count"], "copy", "copies")
        yield f"{result.get('job', answer['job'])} {result['name']} ({copies}): [{verdict}] {result['summary']}"
        details = [result["advice"], estimates.describe(result["estimate"], now) if result["estimate"] else ""]
        yield from (f"  {line}" for line in [*details, *result["notes"]] if line)

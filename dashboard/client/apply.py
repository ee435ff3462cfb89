"""Defines `whywait apply`, which sends a configuration file and the secrets that it names to the server."""

import json
import os
import re
from collections import Counter
from typing import IO, Any

import click
import httpx

from dashboard.client import server
from dashboard.wording import printable

VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
LARGEST_FILE = 900_000  # With its variables and JSON's escapes, it has to fit in the API's 1 MB.
TIMEOUT = 120
SIGNS = {"add": "+", "change": "~", "remove": "-"}


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Show the difference, and what retention would delete. Change nothing.")
@click.option("--prune", is_flag=True, help="Also remove what the file's sections lack.")
def apply(file: IO[bytes], dry_run: bool, prune: bool) -> None:
    """Make the server's settings match a YAML file.

    FILE is in the form that `whywait export` writes, and - is standard input. ${NAME} in a secret's place is read from
    this command's environment. WHYWAIT_TOKEN needs the admin scope.
    """
    text, file_name = read_text(file), getattr(file, "name", "-")
    variables = {name: os.environ[name] for name in VARIABLE.findall(text) if name in os.environ}
    body = json.dumps({"text": text, "variables": variables, "dry_run": dry_run, "prune": prune}, ensure_ascii=False)
    try:
        response = request("POST", body.encode())
    except UnicodeError:
        raise click.ClickException("A variable that the file names is not UTF-8 text.") from None
    try:
        answer = response.json()
        lines = report_lines(answer, dry_run) if response.is_success else mistake_lines(answer, file_name)
    except (ValueError, LookupError, TypeError):
        raise click.ClickException(server.complaint(response)) from None
    for line in lines:
        click.echo(printable(line), err=not response.is_success)
    if not response.is_success:
        raise click.ClickException("Nothing was changed.")


def read_text(file: IO[bytes]) -> str:
    content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise click.ClickException(f"The file is larger than {LARGEST_FILE // 1000} KB.")
    try:
        # YAML tells its encodings apart in the same way as JSON. PowerShell redirects output as UTF-16.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise click.ClickException(f"Line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise click.ClickException(f"Line {text.count(chr(10), 0, text.index(chr(0))) + 1} has a NUL character.")
    return text


def request(method: str, body: bytes | None = None) -> httpx.Response:
    try:
        with server.connect(timeout=TIMEOUT) as client:
            return client.request(method, "configuration/", content=body, headers={"Content-Type": "application/json"})
    except httpx.HTTPError as error:
        raise click.ClickException(f"whywait did not answer at {server.address()}: {error}") from None


def mistake_lines(answer: Any, file_name: str) -> list[str]:
    return [
        ": ".join(filter(None, [f"{file_name}, line {mistake['line']}", mistake["field"], mistake["message"]]))
        for mistake in answer["mistakes"]
    ]


def report_lines(answer: Any, dry_run: bool) -> list[str]:
    lines = []
    for change in answer["changes"]:
        lines.append(f"{SIGNS[change['action']]} {change['section']}: {change['name']}")
        lines += [f"    {detail}" for detail in change["details"]]
    counts = Counter(change["action"] for change in answer["changes"])
    if not counts:
        summary = "No changes."
    elif dry_run:
        summary = "Dry run: {add} to add, {change} to change, {remove} to remove. Nothing was changed."
    else:
        summary = "Applied: {add} added, {change} changed, {remove} removed."
    return [*lines, *answer["notes"], summary.format_map(counts)]

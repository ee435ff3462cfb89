"""`whywait why` shows the Why page in a terminal."""

import json
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click
import httpx

from dashboard.client import estimates, server
from dashboard.wording import counted, duration, listed, printable

Row = dict[str, Any]
MOST_WAITS = 20
MOST_GROUPED = 1000
MOST_NODES = 10
WATCH_EVERY = 1.0
VERDICTS = {
    "needs_action": ("needs a person", "red"),
    "unknown": ("not known whether it clears", "yellow"),
    "clears": ("clears by itself", "blue"),
}
STATES = {
    "running": "is running",
    "succeeded": "succeeded",
    "failed": "failed",
    "stopped": "ran, and was stopped",
    "never_ran": "was stopped before it ever ran",
}


class Unavailable(click.ClickException):
    """The request failed in a way that is worth another try."""


@click.command()
@click.argument("job_or_url")
@click.option("--watch", is_flag=True, help="Keep going, and print again when something changes.")
@click.option("--json", "as_json", is_flag=True, help="Print the open waits as JSON, one document a line with --watch.")
def why(job_or_url: str, watch: bool, as_json: bool) -> None:
    """Say why a job is waiting. An allocation, a pod, an evaluation's id or a Nomad or Concourse URL will do too.

    It asks the whywait at WHYWAIT_URL, with the token in WHYWAIT_TOKEN.
    """
    shown: object = None
    printed: Row = {"waits": []}
    with server.connect() as client:
        while True:
            try:
                answer = ask(client, job_or_url, grouped=not as_json)
            except Unavailable as error:
                if not watch:
                    raise
                if shown != error.message:
                    error.show()
                shown = error.message
            else:
                if "problem" in answer and not watch:
                    raise click.ClickException(printable(answer["problem"]))
                if not (answer["work"] or watch):
                    stale = "".join(f" {line}" for line in stale_lines(answer))
                    raise click.ClickException(printable(f"whywait knows no work that matches {job_or_url}.{stale}"))
                if change_key(answer) != shown or estimates_moved(printed, answer):
                    printed = answer
                    click.echo(json.dumps(answer, indent=None if watch else 2) if as_json else "\n".join(lines(answer)))
                    sys.stdout.flush()
                shown = change_key(answer)
            if not watch:
                return
            time.sleep(WATCH_EVERY)


def get(client: httpx.Client, route: str, **params: str | int) -> Row:
    try:
        reply = client.get(route, params=params)
    except httpx.HTTPError as error:
        raise Unavailable(printable(f"Cannot reach whywait at {server.address()}: {error}")) from None
    if reply.status_code == 401:
        raise click.ClickException(
            f"{server.complaint(reply)}\nSet WHYWAIT_TOKEN to a valid token. Make one at "
            f"{server.address()}/tokens/, or on the server with: whywait token create me --scope read"
        )
    if not reply.is_success:
        transient = reply.is_server_error or route[-2].isdigit()
        raise (Unavailable if transient else click.ClickException)(server.complaint(reply))
    try:
        return dict(reply.json())
    except (ValueError, TypeError):
        raise click.ClickException(printable(f"{server.address()} does not answer as whywait does.")) from None


def ask(client: httpx.Client, query: str, *, grouped: bool = False) -> Row:
    """With `grouped`, the dispatches of one job that wait for the same reason are given as their oldest wait."""
    waits = get(client, "waits/", q=query, open="true", limit=MOST_GROUPED if grouped else MOST_WAITS)
    groups: dict[object, list[Row]] = {}
    for wait in waits["results"]:
        alike = tuple(wait.get(field) for field in ("source", "namespace", "parent", "name", "reason", "verdict"))
        groups.setdefault(alike if grouped and wait.get("parent") else wait["id"], []).append(wait)
    shown = sorted(groups.values(), key=lambda group: list(VERDICTS).index(group[0]["verdict"]))[:MOST_WAITS]
    details = [details_of(client, group, partial=waits["next"] is not None) for group in shown]
    details.sort(key=lambda wait: (list(VERDICTS).index(wait["verdict"]), wait["id"]))
    work = get(client, "work/", q=query, limit=MOST_WAITS)
    return {
        "waits": details,
        "more": waits["next"] is not None or len(groups) > MOST_WAITS,
        "work": work["results"],
        "sources": get(client, "sources/", limit=1000)["results"],
    } | ({"problem": work["problem"]} if "problem" in work else {})


def details_of(client: httpx.Client, group: list[Row], *, partial: bool) -> Row:
    """`partial` says that the group may have more waits than were listed."""
    oldest = min(group, key=lambda wait: (datetime.fromisoformat(wait["waiting_since"]), wait["id"]))
    details = get(client, f"waits/{oldest['id']}/")
    if len(group) > 1:
        details |= {"count": sum(wait["count"] for wait in group), "node": None}
    if (jobs := len({wait["job"] for wait in group})) > 1:
        details |= {"job": f"{oldest['parent']} x{jobs:,}{'+' if partial else ''}", "oldest": oldest["job"]}
    return details


def change_key(answer: Row) -> object:
    """Returns the parts of an answer whose change makes `--watch` print again."""
    waits = [(wait["id"], wait["count"], wait["summary"]) for wait in answer["waits"]]
    return waits, [work.get("state") for work in answer["work"]], [source["state"] for source in answer["sources"]]


def estimates_moved(before: Row, after: Row) -> bool:
    old = {wait["id"]: wait.get("estimate") for wait in before["waits"]}
    return any(estimates.has_moved(old.get(wait["id"]), wait.get("estimate"), time.time()) for wait in after["waits"])


def stale_lines(answer: Row) -> list[str]:
    asked = {work["source"] for work in answer["work"]}
    return [
        f"{source['name']} is {source['state']}, so this may be out of date. {source['detail']}".strip()
        for source in answer["sources"]
        if source["state"] not in ("live", "imported") and (source["name"] in asked or not asked)
    ]


def lines(answer: Row) -> Iterator[str]:
    stale = stale_lines(answer)
    yield from (click.style(printable(line), fg="yellow") for line in stale)
    frozen = {source["name"]: source["last_heard_at"] for source in answer["sources"] if source["state"] == "imported"}
    for wait in answer["waits"]:
        now = datetime.fromisoformat(frozen[wait["source"]]).timestamp() if wait["source"] in frozen else time.time()
        yield from wait_lines(wait, now)
    if answer["more"]:
        yield "There are more waits than these."
    if not answer["work"]:
        yield printable(answer.get("problem", "No work matches yet."))
    elif not answer["waits"]:
        jobs = printable(listed(list(dict.fromkeys(work["job"] for work in answer["work"]))))
        yield f"{jobs}: {'no wait was open when last heard from' if stale else 'not waiting'}."
    yield from state_lines(answer)


def state_lines(answer: Row) -> Iterator[str]:
    """Says how work stands if none of it waits, and links to failures. An older server gives no states."""
    for work in answer["work"]:
        name, failure = f"{work['job']} {work['name']}", work.get("failure_url")
        if work.get("state") == "waiting" and failure:
            yield printable(f"{name} last failed here: {failure}")
        elif work.get("state") in STATES and not answer["waits"]:
            yield printable(f"  {name} {STATES[work['state']]}{f': {failure}' if failure else '.'}")


def wait_lines(wait: Row, now: float) -> Iterator[str]:
    verdict, colour = VERDICTS[wait["verdict"]]
    age = ("at least " if wait["at_least"] else "") + duration(
        now - datetime.fromisoformat(wait["waiting_since"]).timestamp()
    )
    where = f" on {wait['node']}" if wait["node"] else ""
    title = click.style(printable(f"{wait['job']} {wait['name']}"), bold=True)
    copies = counted(wait["count"], "copy", "copies")
    yield title + printable(f" ({wait['source']}, {wait['namespace']}): {copies}{where}, waiting for {age}")
    yield f"  {click.style(f'[{verdict}]', fg=colour)} {printable(wait['summary'])}"
    details = [wait["advice"]]
    if "oldest" in wait:
        details.append(f"The rest is about the oldest of them, {wait['oldest']}.")
    if wait.get("estimate"):
        details.append(estimates.describe(wait["estimate"], now))
    elif wait.get("no_estimate"):
        details.append(wait["no_estimate"])
    details += [f"{node['name']}: {' '.join(node['obstacles']) or 'Fits.'}" for node in wait["nodes"][:MOST_NODES]]
    if len(wait["nodes"]) > MOST_NODES:
        details.append("The page has the other nodes.")
    if wait["nodes"] and wait["nodes_inferred"]:
        details.append("Which nodes match is inferred.")
    if holders := describe_holders(wait["holders"]):
        details.append(f"Held by {listed(holders, most=5)}.")
    details += [f"({item['basis']}) {item['text']}" for item in wait["evidence"]]
    yield from (f"  {printable(line)}" for line in [*details, wait["url"]])
    yield ""


def describe_holders(holders: list[Row]) -> list[str]:
    """Describes the holders on each node, largest first, with the dispatches of one job together."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for holder in holders:
        job = holder.get("parent") or holder["job"]
        groups.setdefault((holder["namespace"], job, holder["name"], holder["node"]), []).append(holder)
    sized = [(sum(holder.get("memory") or 0 for holder in group), key, group) for key, group in groups.items()]
    described = []
    for memory, (_, job, name, node), group in sorted(sized, key=lambda entry: -entry[0]):
        labels = [label for holder in group for label in holder["labels"]]
        unit = next((holder.get("memory_unit") for holder in group if holder.get("memory")), None) or "MB"
        notes = [f"{listed(labels)} on {node}" if labels else node, f"{memory:,} {unit}" if memory else ""]
        notes += sorted({f"stuck: {holder['stuck']}" for holder in group if holder.get("stuck")})
        title = (f"{job} {name} x{len(group)}" if len(group) > 1 else f"{group[0]['job']} {name}").strip()
        described.append(f"{title} ({', '.join(filter(None, notes))})" if any(notes) else title)
    return described

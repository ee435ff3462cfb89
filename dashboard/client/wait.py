"""`whywait wait` follows a job's newest submission until it runs, fails or needs a person."""

import math
import os
import sys
import time
from datetime import datetime
from typing import NamedTuple

import click
import httpx

from dashboard.client import estimates, server
from dashboard.client.server import CANNOT_SAY, FAILED, NEEDS_PERSON, TIMED_OUT
from dashboard.client.why import VERDICTS, Row, Unavailable, get
from dashboard.wording import counted, duration, listed, printable

POLL_EVERY = 1.0
BRIEFLY = 3.0  # A copy that has just started may crash, and one that has just failed may be tried again.
# A source may lag by 6 s before it counts as stale, and reports a new wait 2 s after it began.
SETTLED = 8.0
FIRST_CONTACT = 10.0
PATIENCE = 30.0
LOG_LINES = 20
EXIT_STATUS = {"running": 0, "succeeded": 0, "failed": FAILED, "stopped": FAILED}


class Ending(NamedTuple):
    """Says how the command ends if things stay as they are for `after` seconds."""

    status: int
    message: str
    after: float
    subject: object = None  # If this changes, the time starts again.


@click.command()
@click.argument("job_or_url")
@click.option("--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Give up after this long.")
@click.option("--source", default="", help="The source, if several have a job of this name.")
@click.option("--namespace", default="", help="The namespace, if several have a job of this name.")
def wait(job_or_url: str, timeout: float | None, source: str, namespace: str) -> None:
    """Wait until a job's newest submission runs, and say why while it does not.

    It exits 0 once the job runs or has succeeded, 3 if it needs a person, 4 if it failed or was stopped, 5 at the
    timeout, and 1 if whywait cannot say. It asks the whywait at WHYWAIT_URL, with the token in WHYWAIT_TOKEN.
    """
    if not job_or_url.strip():
        raise click.BadParameter("It is empty.", param_hint="JOB_OR_URL")
    with server.connect() as client:
        follower = SubmissionFollower(client, {"q": job_or_url, "source": source, "namespace": namespace}, timeout)
        ending = follower.follow()
        if ending.status:
            follower.print_logs()
    click.echo(printable(ending.message), err=ending.status == CANNOT_SAY)
    sys.exit(ending.status)


class SubmissionFollower:
    def __init__(self, client: httpx.Client, query: dict[str, str], timeout: float | None) -> None:
        self.client, self.query, self.timeout = client, query, timeout
        self.patience = PATIENCE if timeout is None else math.inf
        self.reached = False
        self.first: object = None  # This is how the submission stood at the first answer.
        self.said = ""
        self.shown: dict[object, Row] = {}
        self.failures: list[Row] = []
        self.shown_failures: set[int] = set()

    def follow(self) -> Ending:
        began = since = time.monotonic()
        deadline = began + (math.inf if self.timeout is None else self.timeout)
        previous, changed = None, False
        while True:
            asked = time.monotonic()
            ending, now = self.look(), time.monotonic()
            if previous and (ending.status, ending.subject) != (previous.status, previous.subject):
                since, changed = asked, True
            previous = ending
            if asked - since >= ending.after or not ending.after:
                return ending
            if now >= deadline:
                # There is no time left to see whether a verdict lasts, so one counts only if it held throughout.
                if ending.status == NEEDS_PERSON and changed:
                    return Ending(TIMED_OUT, "It is still waiting.", 0)
                return ending._replace(status=TIMED_OUT) if ending.subject == "unheard" else ending
            # A large job takes the scheduler a while to list, so a slow answer is followed by a longer pause.
            time.sleep(min(max(POLL_EVERY, min(2 * (now - asked), 10)), deadline - now))

    def look(self) -> Ending:
        """Asks once, and prints what has changed."""
        try:
            answer = get(self.client, "submissions/", **self.query)
        except Unavailable as error:
            self.say(error.message)
            after = self.patience if self.reached else FIRST_CONTACT
            return Ending(CANNOT_SAY, "whywait cannot say, because it does not answer.", after, "unreachable")
        if "results" not in answer:
            raise click.ClickException(printable(f"{server.address()} does not answer as whywait does."))
        self.reached, found = True, self.choose(answer["results"])
        standing = found and (found["job"], found["state"], found["since"])
        self.first = self.first or [standing]
        if found:
            self.query |= {"source": found["source"], "namespace": found["namespace"]}
            if found["confirmed"] and "://" not in self.query["q"]:
                self.query["q"] = found["job"]  # A later dispatch of the same parent is someone else's.
        if doubts := [found["doubt"]] if found and found["doubt"] else [] if found else answer["doubts"]:
            self.say(" ".join(doubts))
            return Ending(CANNOT_SAY, "whywait cannot say, because its data is not current.", self.patience, "stale")
        if not found:
            self.say(f"whywait has not yet heard of {self.query['q']}.")
            return Ending(CANNOT_SAY, f"whywait knows no job named {self.query['q']}.", self.patience, "unheard")
        self.report(found)
        return self.ending_of(found, standing, predates=self.first == [standing])

    def choose(self, results: list[Row]) -> Row | None:
        results = [row for row in results if row["namespace"] == os.environ.get("NOMAD_NAMESPACE")] or results
        if len(results) > 1 and len({(row["source"], row["namespace"]) for row in results}) == 1:
            jobs = listed(sorted(row["job"] for row in results), most=5)
            raise click.ClickException(printable(f"Several jobs match: {jobs}. Give the name or URL of one."))
        if len(results) > 1:
            places = listed([f"{row['namespace']} in {row['source']}" for row in results], most=5)
            raise click.ClickException(printable(f"Several jobs match: {places}. Add --namespace or --source."))
        return results[0] if results else None

    def ending_of(self, found: Row, standing: object, *, predates: bool) -> Ending:
        job, state = found["job"], found["state"]
        stuck = any(each["verdict"] == "needs_action" for each in found["waits"])
        if state in EXIT_STATUS:
            after = 0 if state == "succeeded" else BRIEFLY
            # Unless the scheduler has confirmed it, this may be an earlier run whose successor is yet to be reported.
            after = 0 if found["imported"] else SETTLED if predates and not found["confirmed"] else after
            return Ending(EXIT_STATUS[state], f"{job}: {found['detail']}", after, standing)
        if stuck:
            return Ending(NEEDS_PERSON, f"{job} needs a person.", 0 if found["imported"] else SETTLED)
        if found["imported"] and self.timeout is None:
            return Ending(
                CANNOT_SAY, f"{found['source']} is an imported picture, so {job} will wait in it for ever.", 0
            )
        return Ending(TIMED_OUT, f"{job} is still waiting after {duration(self.timeout or 0)}.", math.inf)

    def say(self, line: str) -> None:
        if line != self.said:
            click.echo(printable(line), err=True)
        self.said = line

    def report(self, found: Row) -> None:
        waiting = found["state"] == "waiting"
        self.failures = found["failures"] if waiting or found["state"] == "failed" else []
        for failure in reversed(self.failures):
            if failure["id"] not in self.shown_failures:
                self.shown_failures.add(failure["id"])
                where = f" on {failure['node']}" if failure["node"] else ""
                click.echo(printable(f"{failure['job']} {failure['name']} failed{where}: {failure['cause']}"))
        if waiting and not (found["waits"] or self.shown):
            self.say(f"{found['job']}: {found['detail']}")
        shown: dict[object, Row] = {}
        now = datetime.fromisoformat(found["now"]).timestamp()
        for each in found["waits"]:
            key = each["name"], each["node"], each["verdict"], each["summary"], each["count"]
            if key in self.shown and not estimates.has_moved(self.shown[key]["estimate"], each["estimate"], now):
                shown[key] = self.shown[key]
            elif found["imported"] or not has_just_been_placed(each, now):
                shown[key], self.said = each, ""
                click.echo("\n".join(map(printable, wait_lines(each, now, with_advice=key not in self.shown))))
        self.shown = shown

    def print_logs(self) -> None:
        for failure in self.failures[:1]:
            try:
                logs = get(self.client, f"failures/{failure['id']}/").get("logs")
            except click.ClickException as error:
                self.say(error.message)
                continue
            if logs is None:
                click.echo("To see the end of its log here, use a token that may read logs.")
            for log in logs or ():
                if lines := log["text"].rstrip().splitlines()[-LOG_LINES:] or [log["missing"]] * bool(log["missing"]):
                    click.echo(printable(f"{log['task']} {log['stream']}:".strip()))
                    click.echo("\n".join(f"  | {printable(click.unstyle(line))}" for line in lines))
            click.echo(printable(failure["url"]))


def has_just_been_placed(wait: Row, now: float) -> bool:
    """Every copy is starting for a moment, which is not worth a line in a log."""
    return bool(wait["reason"] == "starting") and now < datetime.fromisoformat(wait["since"]).timestamp() + BRIEFLY


def wait_lines(wait: Row, now: float, *, with_advice: bool) -> list[str]:
    copies = counted(wait["count"], "copy", "copies") + (f" on {wait['node']}" if wait["node"] else "")
    lines = [f"{wait['job']} {wait['name']} ({copies}): [{VERDICTS[wait['verdict']][0]}] {wait['summary']}"]
    details = [wait["advice"] if with_advice else "", wait["url"] if wait["verdict"] == "needs_action" else ""]
    details.append(estimates.describe(wait["estimate"], now) if wait["estimate"] else "")
    return lines + [f"  {line}" for line in details if line]

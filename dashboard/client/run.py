"""`whywait run` takes a slot, runs a command and reports it. Whatever goes wrong with whywait, the command runs."""

import errno
import math
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

import click

from dashboard.client.child import Child, Stopped
from dashboard.client.gate import RESTART, GateError, ServerConnection, Slot
from dashboard.client.readiness import wait_until_ready
from dashboard.client.report import Report
from dashboard.wording import clipped, duration, printable

LONGEST_NAME = 255
CAP = click.IntRange(1, 1_000_000)
PRIORITY = click.IntRange(1 - 2**31, 2**31 - 1)


def check_name(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None and not 0 < len(value := as_text(value)) <= LONGEST_NAME:
        raise click.BadParameter(f"It takes 1 to {LONGEST_NAME} characters.")
    return value


def as_text(argument: str) -> str:
    return os.fsencode(argument).decode(errors="replace").strip()


def check_seconds(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise click.BadParameter("It takes a number of seconds.")
    return value


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--job", required=True, callback=check_name, help="What it is a run of, such as shop/unit.")
@click.option("--name", callback=check_name, help="Names this run, such as a build number. By default one is made up.")
@click.option(
    "--namespace", default="default", callback=check_name, help="The team or project that the job belongs to."
)
@click.option("--node", default=socket.gethostname, callback=check_name, help="This machine. By default its host name.")
@click.option("--pool", callback=check_name, help="The pool that this machine belongs to.")
@click.option("--max-active", type=CAP, help="Say that this machine takes at most so many runs at once.")
@click.option("--priority", type=PRIORITY, help="Higher goes first, under a limit that has such an order.")
@click.option("--ready", metavar="COMMAND", help="The run counts as starting until this shell command succeeds.")
@click.option(
    "--max-wait", type=click.FloatRange(0), callback=check_seconds, help="Run anyway after these seconds in line."
)
@click.option(
    "--ttl",
    type=click.FloatRange(1, 86_400),
    callback=check_seconds,
    default=60,
    show_default=True,
    help="Seconds for which the slot outlives this process if it is killed.",
)
@click.option("--no-log", is_flag=True, help="Send none of the command's output, even if it fails.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    job: str,
    name: str | None,
    namespace: str,
    node: str,
    pool: str | None,
    max_active: int | None,
    priority: int | None,
    ready: str | None,
    max_wait: float | None,
    ttl: float,
    no_log: bool,
    command: tuple[str, ...],
) -> None:
    """Take a slot on this machine, run COMMAND, and report how it went.

    WHYWAIT_TOKEN needs the gate and ingest scopes. If whywait is down, the command still runs.
    """
    key = secrets.token_hex(10)
    generated_name = f"{clipped(as_text(PurePath(command[0]).name), 40)}-{key[:8]}"
    about = {
        "namespace": namespace,
        "job": job,
        "name": name or generated_name,
        "allocation": f"run-{key}",
        "node": node,
    }
    connection = ServerConnection()
    report = Report(connection, about, {"node": node, "pool": pool, "max_active": max_active})
    # Another run may put the machine in another pool before this one has asked.
    terms = {"pool": pool, "keep_pool": True if pool else None, "ttl": ttl, "priority": priority}
    this_run = Run(report, Slot(connection, {**about, **terms}), ends_its_work=name is None)
    try:
        this_run.take_slot(max_wait)
    except Stopped:
        status = 128 + this_run.child.stopped_by
        this_run.record_end(time.time(), outcome="cancelled", message="Stopped while it waited for a slot")
    else:
        status = this_run.execute(command, keep_tail=not no_log, renew_every=ttl / 3, ready=ready)
    this_run.finish()
    this_run.child.share_interrupt()
    sys.exit(status)


class Run:
    """A run takes a slot, runs the command while it renews the slot, and reports each stage to whywait."""

    def __init__(self, report: Report, slot: Slot, *, ends_its_work: bool) -> None:
        self.report, self.slot, self.child = report, slot, Child()
        self.ends_its_work = ends_its_work  # A name that was given may be shared with other runs.
        self.granted = self.warned = False
        self.command_ended = threading.Event()
        self.news = threading.Event()  # This cuts short the pause between two renewals.

    def take_slot(self, max_wait: float | None) -> None:
        self.report.add("allocation.placed", time.time())
        self.child.interruptible = True
        with suppress(GateError):  # A lasting error is reported when the run ends.
            self.report.send()
        try:
            waited = self.slot.acquire(say, max_wait)
        except GateError as error:
            self.warned = not self.report.begun
            say(f"{error}. Running without a slot.")
        else:
            self.granted = True
            if waited:
                say(f"Got a slot after {duration(waited)}.")
        self.child.interruptible = False

    def execute(self, command: Sequence[str], *, keep_tail: bool, renew_every: float, ready: str | None) -> int:
        """Runs the command, and returns its status as a shell would give it."""
        try:
            self.child.start(command, keep_tail=keep_tail)
        except OSError as error:
            status = 127 if error.errno == errno.ENOENT else 126
            message = f"Cannot run {printable(clipped(as_text(command[0]), 200))}: {error.strerror}"
            say(message)
            self.record_end(time.time(), outcome="failed", exit_code=status, message=message)
            return status
        threads = [threading.Thread(target=self.keep_slot, args=(renew_every,), daemon=True)]
        if ready:
            threads.append(threading.Thread(target=self.report_when_ready, args=(ready,), daemon=True))
        else:
            self.report.add("allocation.started", time.time())
        for thread in threads:
            thread.start()
        code, ended_at = self.child.wait(), time.time()
        if not self.child.drain() and code == 0:
            code = -self.child.stopped_by  # Its output was cut short, as if the signal had come while it wrote.
        self.command_ended.set()
        self.news.set()
        for thread in threads:
            thread.join()  # A renewal that came after the release would take a new slot.
        status = code if code >= 0 else 128 - code
        if status == 0 or self.child.stopped_by:
            self.record_end(ended_at, outcome="cancelled" if status else "succeeded", exit_code=status)
        else:
            message = f"Killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
            self.record_end(ended_at, outcome="failed", exit_code=status, message=message, log=self.child.log())
        return status

    def report_when_ready(self, ready: str) -> None:
        try:
            if not wait_until_ready(ready, self.command_ended):
                return
        except OSError as error:
            say(f"Cannot run the --ready command: {error.strerror}. The run counts as started.")
        self.report.add("allocation.started", time.time())
        self.news.set()

    def keep_slot(self, every: float) -> None:
        # If whywait has never answered, the first try is delayed, or a short command would wait for it again.
        pause = 0 if self.report.begun else every
        while True:
            self.news.wait(pause)
            self.news.clear()
            if self.command_ended.is_set():
                return
            with suppress(GateError):
                self.report.send()
            # A run without a slot takes a free one too, but only once the gate knows whether it has started.
            if self.granted or not self.report.unsent:
                with suppress(GateError):
                    self.slot.renew()
            pause = every

    def record_end(self, at: float, **fields: object) -> None:
        self.report.add("allocation.ended", at, **fields)
        if self.ends_its_work:
            self.report.add("work.ended", at)

    def finish(self) -> None:
        """Reports the end of the run, which also frees the slot. A signal cuts the retries short."""
        with suppress(Stopped):
            self.child.interruptible = True
            try:
                self.send_end()
            except GateError as error:
                if not self.warned:
                    say(f"{error}. The end of this run was not reported.")
                if not error.transient:
                    with suppress(GateError):
                        self.slot.release()
            self.child.interruptible = False

    def send_end(self) -> None:
        deadline = time.monotonic() + (RESTART if self.report.begun and not self.child.stopped_by else 0)
        while True:
            try:
                return self.report.send()
            except GateError as error:
                if not error.transient or time.monotonic() >= deadline:
                    raise
                time.sleep(0.5)


def say(message: str) -> None:
    with suppress(OSError):
        click.echo(f"whywait: {message}", err=True)

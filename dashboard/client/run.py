"""`whywait run`: takes a slot, runs a command and reports it. Whatever goes wrong with whywait, the command runs."""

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
from dashboard.client.report import Report
from dashboard.wording import clipped, duration, printable

LONGEST_NAME = 255
CAP = click.IntRange(1, 1_000_000)


def named(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None and not 0 < len(value := as_text(value)) <= LONGEST_NAME:
        raise click.BadParameter(f"It takes 1 to {LONGEST_NAME} characters.")
    return value


def as_text(argument: str) -> str:
    return os.fsencode(argument).decode(errors="replace").strip()


def seconds(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise click.BadParameter("It takes a number of seconds.")
    return value


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--job", required=True, callback=named, help="What it is a run of, such as shop/unit.")
@click.option("--name", callback=named, help="Names this run, such as a build number. By default one is made up.")
@click.option("--namespace", default="default", callback=named, help="The team or project that the job belongs to.")
@click.option("--node", default=socket.gethostname, callback=named, help="This machine. By default its host name.")
@click.option("--pool", callback=named, help="The pool that this machine belongs to.")
@click.option("--max-active", type=CAP, help="Say that this machine takes at most so many runs at once.")
@click.option("--max-wait", type=click.FloatRange(0), callback=seconds, help="Run anyway after these seconds in line.")
@click.option(
    "--ttl",
    type=click.FloatRange(1, 86_400),
    callback=seconds,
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
    max_wait: float | None,
    ttl: float,
    no_log: bool,
    command: tuple[str, ...],
) -> None:
    """Take a slot on this machine, run COMMAND, and report how it went.

    WHYWAIT_TOKEN needs the gate and ingest scopes. If whywait is down, the command still runs.
    """
    key = secrets.token_hex(10)
    made_up = f"{clipped(as_text(PurePath(command[0]).name), 40)}-{key[:8]}"
    about = {"namespace": namespace, "job": job, "name": name or made_up, "allocation": f"run-{key}", "node": node}
    link = ServerConnection()
    report = Report(link, about, {"node": node, "pool": pool, "max_active": max_active})
    this = Run(report, Slot(link, {**about, "pool": pool, "ttl": ttl}), ends_its_work=name is None)
    try:
        this.take_slot(max_wait)
    except Stopped:
        status = 128 + this.child.stopped_by
        this.note_end(time.time(), outcome="cancelled", message="Stopped while it waited for a slot")
    else:
        status = this.execute(command, keep_tail=not no_log, renew_every=ttl / 3)
    this.finish()
    this.child.share_interrupt()
    sys.exit(status)


class Run:
    def __init__(self, report: Report, slot: Slot, *, ends_its_work: bool) -> None:
        self.report, self.slot, self.child = report, slot, Child()
        self.ends_its_work = ends_its_work  # A name that was given may be shared with other runs.
        self.granted = self.warned = False
        self.over = threading.Event()

    def take_slot(self, max_wait: float | None) -> None:
        self.report.note("allocation.placed", time.time())
        self.child.interruptible = True
        with suppress(GateError):  # If it lasts, it is told at the end.
            self.report.send()
        try:
            waited = self.slot.acquire(say, max_wait)
        except GateError as trouble:
            self.warned = not self.report.begun
            say(f"{trouble}. Running without a slot.")
        else:
            self.granted = True
            if waited:
                say(f"Got a slot after {duration(waited)}.")
        self.child.interruptible = False

    def execute(self, command: Sequence[str], *, keep_tail: bool, renew_every: float) -> int:
        """Returns the status as a shell would give it."""
        try:
            self.child.start(command, keep_tail=keep_tail)
        except OSError as error:
            status = 127 if error.errno == errno.ENOENT else 126
            message = f"Cannot run {printable(clipped(as_text(command[0]), 200))}: {error.strerror}"
            say(message)
            self.note_end(time.time(), outcome="failed", exit_code=status, message=message)
            return status
        self.report.note("allocation.started", time.time())
        keeper = threading.Thread(target=self.keep_slot, args=(renew_every,), daemon=True)
        keeper.start()
        code, ended_at = self.child.wait(), time.time()
        self.child.drain()
        self.over.set()
        keeper.join()  # A renewal that came after the release would take a new slot.
        status = code if code >= 0 else 128 - code
        if status == 0 or self.child.stopped_by:
            self.note_end(ended_at, outcome="cancelled" if status else "succeeded", exit_code=status)
        else:
            message = f"Killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
            self.note_end(ended_at, outcome="failed", exit_code=status, message=message, log=self.child.log())
        return status

    def keep_slot(self, every: float) -> None:
        # A whywait that has never answered is left alone at first, or a short command would wait for it again.
        pause = 0 if self.report.begun else every
        while not self.over.wait(pause):
            with suppress(GateError):
                self.report.send()
            # One that ran without a slot takes a free one too, but only once the gate knows not to put it in line.
            if self.granted or not self.report.unsent:
                with suppress(GateError):
                    self.slot.renew()
            pause = every

    def note_end(self, at: float, **fields: object) -> None:
        self.report.note("allocation.ended", at, **fields)
        if self.ends_its_work:
            self.report.note("work.ended", at)

    def finish(self) -> None:
        """The end's event frees the slot too. A signal cuts the tries short."""
        with suppress(Stopped):
            self.child.interruptible = True
            try:
                self.send_end()
            except GateError as trouble:
                if not self.warned:
                    say(f"{trouble}. The end of this run was not reported.")
                if not trouble.passing:
                    with suppress(GateError):
                        self.slot.release()
            self.child.interruptible = False

    def send_end(self) -> None:
        deadline = time.monotonic() + (RESTART if self.report.begun and not self.child.stopped_by else 0)
        while True:
            try:
                return self.report.send()
            except GateError as trouble:
                if not trouble.passing or time.monotonic() >= deadline:
                    raise
                time.sleep(0.5)


def say(message: str) -> None:
    with suppress(OSError):
        click.echo(f"whywait: {message}", err=True)

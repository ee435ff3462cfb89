"""Runs a command as if nothing stood between it and its caller, and keeps the end of what it writes."""

import math
import os
import re
import select
import signal
import subprocess
import termios
import threading
import time
import tty
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

TAIL_BYTES = 64 * 1024
LINGER = 1  # Output from processes that the command left running is passed on for this many seconds.
LAST_WRITE = 2  # A run that is being stopped waits this many seconds for a reader that has stalled.
PIPE_BYTES = 1024 * 1024  # No pipe can hold more than this.
FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
STOPPING = (*FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP)
ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Stopped(BaseException):
    """A signal asked this process to stop while no command was running."""


class Child:
    """A child runs one command, passes signals on to it, and copies its output while keeping the tail."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.stopped_by = 0
        self.stopped_at = -math.inf
        self.interruptible = False
        self.exited_at: float | None = None
        self.pumps: list[threading.Thread] = []
        self.tail = bytearray()
        self.tail_lock = threading.Lock()
        for number in (*STOPPING, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, the command must inherit the ignored signal.
                signal.signal(number, self.on_signal)

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if number in STOPPING:
            self.stopped_by, self.stopped_at = number, time.monotonic()
            if self.interruptible:
                self.interruptible = False
                raise Stopped
        # A terminal sends its signals to the command too, and many take a second one to mean "no clean-up".
        if self.process and not (number in FROM_KEYBOARD and in_foreground()):
            self.process.send_signal(number)

    def start(self, command: Sequence[str], *, keep_tail: bool) -> None:
        streams = [fd for fd in (1, 2) if keep_tail and is_open(fd)]
        # Streams that lead to the same place share a channel, which keeps their lines in order.
        shared = len(streams) == 2 and os.path.sameopenfile(1, 2)
        channels = {fd: channel_like(fd) for fd in (streams[:1] if shared else streams)}
        write_ends = {fd: channels[1 if shared else fd][1] for fd in streams}
        try:
            # Inherited descriptors stay open: make's job server is one.
            process = subprocess.Popen(command, stdout=write_ends.get(1), stderr=write_ends.get(2), close_fds=False)
        finally:
            for _, write_end in channels.values():
                os.close(write_end)
        missed, self.process = self.stopped_by, process
        if missed:
            process.send_signal(missed)
        for fd, (read_end, _) in channels.items():
            self.pumps.append(threading.Thread(target=self.pump, args=(read_end, fd), daemon=True))
            self.pumps[-1].start()

    def wait(self) -> int:
        """Returns the command's exit code, or the negative of the signal that killed it."""
        assert self.process
        # Any timeout makes this poll. A blocking wait would not run the handler of a signal that another thread got.
        status = self.process.wait(math.inf)
        self.exited_at = time.monotonic()
        return status

    def share_interrupt(self) -> None:
        """Dies of SIGINT if the command did.

        A shell stops its script after Ctrl-C only if what it waited for died of the signal.
        """
        died_of_it = self.process is None or self.process.returncode == -signal.SIGINT
        if self.stopped_by == signal.SIGINT and died_of_it and in_foreground():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    def drain(self) -> bool:
        """Passes on the rest of the output, unless the run is being stopped and nobody reads. Says whether it did."""
        assert self.process
        assert self.exited_at is not None
        for pump in self.pumps:
            while pump.is_alive():
                # A command that succeeded in spite of an earlier signal was not stopped by it.
                stopping = self.stopped_at > self.exited_at or (self.stopped_by and self.process.returncode)
                if stopping and time.monotonic() > max(self.stopped_at, self.exited_at) + LAST_WRITE:
                    return False
                pump.join(0.25)
        return True

    def pump(self, read_end: int, destination: int) -> None:
        overdue = 0
        # A closed terminal gives an error, not an empty read. If our reader has gone, closing tells the command so.
        with suppress(OSError):
            while overdue <= PIPE_BYTES:
                late = self.exited_at is not None and time.monotonic() > self.exited_at + LINGER
                if not select.select([read_end], [], [], 0 if late else 0.25)[0]:
                    if late:
                        break
                    continue
                if not (data := os.read(read_end, TAIL_BYTES)):
                    break
                overdue += len(data) if late else 0
                with self.tail_lock:
                    self.tail += data
                    del self.tail[:-TAIL_BYTES]
                write_all(destination, data)
        os.close(read_end)

    def log(self) -> str:
        with self.tail_lock:
            return ESCAPES.sub("", self.tail.decode(errors="replace")).replace("\0", "\ufffd")


def channel_like(fd: int) -> tuple[int, int]:
    """Opens a pipe, or a terminal if `fd` is one, so that colours and line buffering stay as they were."""
    if not os.isatty(fd):
        return os.pipe()
    read_end, write_end = os.openpty()
    tty.setraw(write_end)
    termios.tcsetwinsize(write_end, termios.tcgetwinsize(fd))
    return read_end, write_end


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])


def is_open(fd: int) -> bool:
    """Returns whether the caller passed `fd` in.

    A number that the caller left closed may since have gone to a socket of ours, which is not inheritable.
    """
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False


def in_foreground() -> bool:
    """Returns whether this process gets the keyboard's signals, which come even if its streams are redirected."""
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False

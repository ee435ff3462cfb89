"""`whywait run` as a real process, against a real server."""

import fcntl
import os
import pty
import signal
import socket
import subprocess
import sys
import termios
import time
from collections import namedtuple
from contextlib import suppress
from itertools import count

import psutil
import pytest

from dashboard.client.child import LAST_WRITE
from tests.support.product import COMMAND, Product
from tests.support.programs import eventually, free_port

# These tests share one server. The tests of the gate and of events repeat its side on PostgreSQL.
pytestmark = [pytest.mark.xdist_group("run"), pytest.mark.one_database]
Result = namedtuple("Result", ["status", "stdout", "stderr"])
numbers = count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    product = Product(tmp_path_factory.mktemp("run"))
    product.start()
    product.env["WHYWAIT_TOKEN"] = product.token("gate", "ingest", source="farm")
    yield product
    product.close()


def take_terminal(fd):
    fcntl.ioctl(fd, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The tests may have been started in the background.


class Machine:
    """A node of its own, on which a job of the same name runs."""

    def __init__(self, product, folder):
        self.product, self.folder, self.name, self.processes = product, folder, f"m{next(numbers)}", []

    def start(self, *arguments, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE} | options
        command = [*COMMAND, "run", "--job", self.name, "--node", self.name, *arguments]
        env = self.product.env | (env or {})
        self.processes.append(subprocess.Popen(command, env=env, cwd=self.folder, start_new_session=True, **options))
        return self.processes[-1]

    def sh(self, script, *flags, input=None, **options):
        process = self.start(*flags, "--", "sh", "-c", script, **options)
        out, err = process.communicate(input, timeout=100)
        return Result(process.returncode, out, err)

    def press_ctrl_c(self, *command):
        """Runs it in the foreground of a terminal, with its streams redirected, and waits for a first line."""
        ours, theirs = pty.openpty()
        process = self.start("--", *command, preexec_fn=lambda: take_terminal(theirs))
        process.stdout.readline()
        os.write(ours, b"\x03")
        return process.wait(60), process.stdout.read()

    def occupy(self, *flags):
        """Takes the only slot, until its standard input is closed."""
        holder = self.start("--max-active", "1", *flags, "--", "cat")
        self.wait_until_running()
        return holder

    def wait_until_running(self):
        eventually(lambda: [row["phase"] for row in self.rows("allocations")] == ["running"])

    def rows(self, route, **filters):
        return self.product.rows(route, node=self.name, **filters)

    def outcomes(self):
        return sorted(row["outcome"] or "" for row in self.rows("allocations"))

    def failure(self):
        [row] = self.rows("failures")
        return self.product.api.get(f"failures/{row['id']}/").json()

    def close(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def machine(server, tmp_path):
    machine = Machine(server, tmp_path)
    yield machine
    machine.close()


def test_input_and_output_pass_through_untouched(machine):
    data = bytes(range(256)) * 4000
    assert machine.sh("cat; echo aside >&2", "--pool", "linux", input=data) == Result(
        status=0, stdout=data, stderr=b"aside\n"
    )

    assert machine.outcomes() == ["succeeded"]
    assert machine.rows("failures") == machine.rows("waits", open="true") == []
    assert [node["running"] for node in machine.product.rows("nodes", pool="linux")] == [0]


def test_a_failure_is_kept_with_its_status_and_the_end_of_its_log(machine):
    script = r"seq 100000; printf '\033[31mred\033[0m \000\377 last words\n' >&2; exit 3"
    status, out, _ = machine.sh(script, stderr=subprocess.STDOUT)

    assert (status, out.count(b"\n")) == (3, 100_001)
    failure = machine.failure()
    assert (failure["exit_code"], failure["cause"]) == (3, "Exited with code 3")
    assert failure["logs"][0]["text"].endswith("100000\nred \ufffd\ufffd last words\n")


def test_no_log_sends_no_output(machine):
    assert machine.sh("echo secret; exit 1", "--no-log") == Result(status=1, stdout=b"secret\n", stderr=b"")
    assert machine.failure()["logs"] == []


def test_a_command_that_is_killed_or_missing_fails_as_in_a_shell(machine):
    assert machine.sh("kill -9 $$").status == 137
    assert machine.start("--", "no-such-program").wait(60) == 127

    causes = sorted(row["cause"] for row in machine.rows("failures"))
    assert causes == ["Cannot run no-such-program: No such file or directory", "Killed by signal 9 (Killed)"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_command_and_cancels_the_run(machine, number):
    process = machine.start(
        "--", "sh", "-c", "trap 'echo caught; exit 7' TERM HUP; echo up; while sleep 0.1; do :; done"
    )
    assert process.stdout.readline() == b"up\n"
    process.send_signal(number)

    assert (process.wait(60), process.stdout.read()) == (7, b"caught\n")
    assert (machine.outcomes(), machine.rows("failures")) == (["cancelled"], [])


def test_a_signal_that_the_system_gives_to_another_thread_reaches_the_command_too(machine):
    process = machine.start("--", "sh", "-c", "echo up; exec cat")
    machine.wait_until_running()
    other_thread = next(thread.id for thread in psutil.Process(process.pid).threads() if thread.id != process.pid)
    os.kill(other_thread, signal.SIGTERM)

    assert process.wait(20) == 128 + signal.SIGTERM


@pytest.mark.parametrize("script", ["exec yes", "head -c 70000 /dev/zero"], ids=["still writing", "has ended"])
def test_a_signal_ends_a_run_whose_output_nobody_reads(machine, script):
    process = machine.start("--", "sh", "-c", script)
    machine.wait_until_running()
    process.terminate()

    assert (process.wait(20), machine.outcomes()) == (128 + signal.SIGTERM, ["cancelled"])


def test_a_command_that_outlives_a_signal_loses_no_output_to_a_slow_reader(machine):
    process = machine.start("--", "sh", "-c", "trap '' HUP; echo up; read go; head -c 70000 /dev/zero")
    assert process.stdout.readline() == b"up\n"
    process.send_signal(signal.SIGHUP)
    time.sleep(0.5)
    process.stdin.close()
    time.sleep(LAST_WRITE + 1)

    assert (len(process.stdout.read()), process.wait(20)) == (70000, 0)


def test_ctrl_c_reaches_the_command_once(machine):
    script = (
        "import os, signal, time; signal.signal(signal.SIGINT, lambda *_: os.write(1, b'caught'));"
        "os.write(1, b'up\\n'); time.sleep(2); exit(7)"
    )
    assert machine.press_ctrl_c(sys.executable, "-c", script) == (7, b"caught")


def test_ctrl_c_that_kills_the_command_is_reported_and_then_kills_the_run(machine):
    assert machine.press_ctrl_c("sh", "-c", "echo up; exec cat") == (-signal.SIGINT, b"")
    assert (machine.outcomes(), machine.rows("failures")) == (["cancelled"], [])


def test_on_a_terminal_the_command_has_one(machine):
    ours, theirs = pty.openpty()
    assert machine.sh("test -t 1 && test -t 2 && echo yes", stdout=theirs, stderr=theirs)[0] == 0
    assert os.read(ours, 100) == b"yes\r\n"


def test_it_ends_with_the_command_whatever_that_left_running(machine):
    assert machine.sh("sleep 1000 & echo done") == Result(status=0, stdout=b"done\n", stderr=b"")


def test_a_reader_that_leaves_ends_the_command(machine):
    process = machine.start("--", "yes")
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(60) == 128 + signal.SIGPIPE


def test_it_says_why_it_waits_while_the_holder_renews_and_then_runs(machine):
    holder = machine.occupy("--ttl", "3")
    waiter = machine.start("--", "touch", "ran")

    assert waiter.stderr.readline().startswith(b"whywait: Waiting for worker capacity")
    assert [wait["reason"] for wait in machine.rows("waits", open="true")] == ["limit"]
    [held] = machine.rows("gate/tickets", stage="active")
    time.sleep(4)
    assert [ticket["id"] for ticket in machine.rows("gate/tickets", stage="active")] == [held["id"]]
    assert not (machine.folder / "ran").exists()

    holder.stdin.close()
    assert (waiter.wait(60), holder.wait(60)) == (0, 0)
    assert (machine.folder / "ran").exists()
    assert {ticket["stage"] for ticket in machine.rows("gate/tickets")} == {"closed"}


def test_with_ready_it_holds_a_starting_slot_until_that_command_succeeds(machine):
    limit = {"source": "farm", "kind": "starting", "per": "node", "node": machine.name, "max": 1}
    machine.product.api.post("limits/", json=limit).raise_for_status()
    first = machine.start("--ready", "test -e up", "--", "sh", "-c", "echo spawned; cat")
    first.stdout.readline()
    second = machine.start("--ready", "sleep 600", "--priority", "7", "--", "true")

    assert b"is at its limit of 1 starting" in second.stderr.readline()
    assert [ticket["priority"] for ticket in machine.rows("gate/tickets", stage="waiting")] == [7]
    (machine.folder / "up").touch()
    assert second.wait(60) == 0
    assert sorted(row["phase"] for row in machine.rows("allocations")) == ["ended", "running"]


def test_a_signal_in_line_gives_up_the_place_and_runs_nothing(machine):
    machine.occupy()
    waiter = machine.start("--", "touch", "ran")
    waiter.stderr.readline()
    waiter.terminate()

    assert waiter.wait(60) == 143
    assert not (machine.folder / "ran").exists()
    assert machine.rows("waits", open="true") == machine.rows("gate/tickets", stage="waiting") == []


def test_max_wait_runs_it_anyway_and_that_is_counted(machine):
    machine.occupy()
    status, out, err = machine.sh("echo ran", "--max-wait", "1")

    assert (status, out) == (0, b"ran\n")
    assert b"No slot came free within 1 s. Running without a slot." in err
    assert len(machine.rows("gate/tickets", ending="bypassed")) == 1


def test_the_slot_of_a_killed_run_lapses(machine):
    os.killpg(machine.occupy("--ttl", "1").pid, signal.SIGKILL)
    assert machine.sh("echo ran")[:2] == (0, b"ran\n")


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"WHYWAIT_URL": f"http://127.0.0.1:{free_port()}"}, b"cannot be reached"),
        ({"WHYWAIT_URL": "http://127.0.0.1:port"}, b"cannot be asked"),
        ({"WHYWAIT_TOKEN": "wrong"}, b"401: The token is unknown"),
        ({"WHYWAIT_TOKEN": "two\nlines"}, b"token holds a character"),
    ],
)
def test_the_command_runs_whatever_is_wrong_with_whywait(machine, env, cause):
    status, out, err = machine.sh("echo ran; exit 4", env=env)

    assert (status, out) == (4, b"ran\n")
    assert cause in err
    assert err.count(b"\n") == 1


def test_a_short_command_does_not_wait_again_for_a_whywait_that_never_answered(machine):
    routes = []
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {"WHYWAIT_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        process = machine.start("--ttl", "3600", "--", "echo", "ran", env=env)
        deaf.settimeout(0.1)
        while process.poll() is None:
            with suppress(TimeoutError), deaf.accept()[0] as connection:
                routes.append(connection.recv(200).split()[1].split(b"/")[3])

    assert (process.stdout.read(), routes) == (b"ran\n", [b"events", b"gate", b"events"])


def test_a_run_that_began_while_whywait_was_down_is_reported_when_it_is_back(machine):
    machine.product.stop(kill=True)
    process = machine.start("--", "sh", "-c", "echo up; cat; exit 5")
    assert process.stdout.readline() == b"up\n"
    machine.product.start()
    process.stdin.close()

    assert process.wait(60) == 5
    assert machine.failure()["exit_code"] == 5


def test_it_starts_without_django():
    code = "import sys, dashboard.site.cli, dashboard.client.run; sys.exit('django' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

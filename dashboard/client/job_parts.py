"""Builds the tasks and the affinity that `whywait inject` adds to a job, as Nomad's JSON."""

from typing import Any, NamedTuple

GATE = "whywait-gate"
KEEP_LOGS = "whywait-keep-logs"
AUDIENCE = "whywait"
# Under `unique.`, a change of the mark leaves the node's computed class alone.
BUSY_KEY, BUSY_VALUE = "unique.whywait_busy", "true"
SECOND = 1_000_000_000
CONTAINER_DRIVERS = ("docker", "podman")
DRIVERS = ("raw_exec", "exec", *CONTAINER_DRIVERS)
IMAGE = "curlimages/curl:8.11.1"  # This is curl's own image, which also has a shell.

# Nomad reads "${" and "%{" in a task's arguments as templates of its own, so the script has neither.
# A shell runs a trap only between commands, so whatever takes time runs in the background.
GATE_SCRIPT = """\
trap 'kill $! 2>/dev/null; exit 0' HUP INT TERM
command -v curl >/dev/null || exit 0
began=$(date +%s) failing= ends=
while :; do
  now=$(date +%s) poll=20
  if [ -n "$failing" ]; then
    [ $((now - failing)) -lt "$WHYWAIT_RETRY_FOR" ] || exit 0
    poll=1
  fi
  limit=$((poll + 10))
  if [ "$WHYWAIT_MAX_WAIT" -gt 0 ]; then
    left=$((began + WHYWAIT_MAX_WAIT - now))
    [ $left -gt 0 ] || exit 0
    ends="&max_wait=$left"
    [ $left -ge $poll ] || poll=$left
    [ $left -ge $limit ] || limit=$((left + 1))
  fi
  echo "Authorization: Bearer $(cat "$NOMAD_SECRETS_DIR/nomad_whywait.jwt")" |
    curl -gsS -X POST -H @- -H 'Content-Length: 0' -m $limit -o /dev/null -w '%''{http_code}' \\
      "$WHYWAIT_GATE?wait=$poll$ends" >"$NOMAD_TASK_DIR/status" &
  wait $!
  case $(cat "$NOMAD_TASK_DIR/status") in
    200) exit 0 ;;
    202) failing= ;;
    *) [ -n "$failing" ] || failing=$(date +%s); sleep 1 & wait $! ;;
  esac
done
"""


class TaskDriver(NamedTuple):
    """Says how Nomad runs the added tasks."""

    name: str = "raw_exec"
    image: str = IMAGE

    @property
    def uses_container(self) -> bool:
        return self.name in CONTAINER_DRIVERS

    def config(self, script: str) -> dict[str, Any]:
        if self.uses_container:
            # A command would only become an argument of the image's own entrypoint.
            return {"image": self.image, "entrypoint": ["/bin/sh", "-c"], "args": [script]}
        return {"command": "/bin/sh", "args": ["-c", script]}


def shell_task(name: str, hook: str, script: str, driver: TaskDriver) -> dict[str, Any]:
    return {
        "Name": name,
        "Driver": driver.name,
        "Lifecycle": {"Hook": hook, "Sidecar": False},
        "Config": driver.config(script),
        "Resources": {"CPU": 10, "MemoryMB": 32},
        # Logs would cost every waiting allocation one more process. Podman's keep theirs, because a disabled log is
        # /dev/null, and that driver hands a task's log over to a rootless Podman's user with chown.
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1} if driver.name == "podman" else {"Disabled": True},
    }


def gate_task(url: str, max_wait: int, retry_for: int, driver: TaskDriver) -> dict[str, Any]:
    """Returns the gate task. With a `max_wait` of 0 it waits for as long as whywait says to."""
    return shell_task(GATE, "prestart", GATE_SCRIPT, driver) | {
        "Env": {"WHYWAIT_GATE": url, "WHYWAIT_MAX_WAIT": str(max_wait), "WHYWAIT_RETRY_FOR": str(retry_for)},
        "Identities": [{"Name": "whywait", "Audience": [AUDIENCE], "File": True, "TTL": 3600 * SECOND}],
    }


def keep_logs_task(driver: TaskDriver) -> dict[str, Any]:
    """Returns a task that delays clean-up.

    A client collects no allocation while one of its tasks runs, which leaves time to fetch a failed task's logs.
    """
    return shell_task(KEEP_LOGS, "poststop", "sleep 3; exit 0", driver)


def busy_affinity() -> dict[str, Any]:
    return {"LTarget": f"${{meta.{BUSY_KEY}}}", "RTarget": BUSY_VALUE, "Operand": "=", "Weight": -100}

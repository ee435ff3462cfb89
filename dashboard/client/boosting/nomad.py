"""Learns from the local Nomad agent which of its tasks ask for a boost."""

import os
import ssl
from collections.abc import Iterator

import click
import httpx
import msgspec
from msgspec import Struct

from dashboard.client.boosting.task_meta import BoostableTask, BoostRequest, InvalidBoostRequest, size_in
from dashboard.client.job_parts import GATE, KEEP_LOGS
from dashboard.wording import clipped

BLOCK_FOR = 60
ACL_HINT = "NOMAD_TOKEN needs agent:read, node:read, and read-job in the namespaces whose tasks are boosted."


class NomadError(Exception):
    pass


class LifecycleSpec(Struct):
    Hook: str = ""


class TaskSpec(Struct):
    Name: str
    Driver: str = ""
    Lifecycle: LifecycleSpec | None = None
    Meta: dict[str, str] | None = None


class GroupSpec(Struct):
    Name: str
    Tasks: list[TaskSpec] | None = None
    Meta: dict[str, str] | None = None


class JobSpec(Struct):
    TaskGroups: list[GroupSpec] | None = None
    Meta: dict[str, str] | None = None


class LocalTaskState(Struct):
    State: str = ""


class LocalAllocation(Struct):
    ID: str
    Namespace: str
    JobID: str
    TaskGroup: str
    ClientStatus: str
    Job: JobSpec | None = None
    TaskStates: dict[str, LocalTaskState] | None = None


class AgentVersion(Struct):
    Version: str = ""


class AgentConfig(Struct):
    Version: AgentVersion | None = None


class AgentSelf(Struct):
    stats: dict[str, dict[str, str]]
    config: AgentConfig | None = None


def variable(name: str) -> str:
    return os.environ.get(f"NOMAD_{name}", "").strip()


def tls_context() -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=variable("CACERT") or None, capath=variable("CAPATH") or None)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Strict mode rejects some certificates that Nomad accepts.
    if variable("CLIENT_CERT"):
        context.load_cert_chain(variable("CLIENT_CERT"), variable("CLIENT_KEY") or None, password="")
    if variable("SKIP_VERIFY").lower() in ("1", "t", "true"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def connect(address: str, verify: ssl.SSLContext | bool = True) -> httpx.AsyncClient:
    """Returns a client that bypasses any proxy, for a daemon on this machine: at an http://, https:// or unix://
    address.
    """
    socket = address.removeprefix("unix://") if address.startswith("unix://") else None
    transport = httpx.AsyncHTTPTransport(verify=verify, uds=socket)
    return httpx.AsyncClient(base_url="http://localhost" if socket else address, transport=transport, timeout=10)


class LocalNomad:
    def __init__(self) -> None:
        address = variable("ADDR") or "http://127.0.0.1:4646"
        if not address.startswith(("http://", "https://", "unix://")):
            raise click.ClickException("NOMAD_ADDR must begin http://, https:// or unix://.")
        try:
            self.http = connect(address, tls_context())
            if token := variable("TOKEN"):
                self.http.headers["X-Nomad-Token"] = token
        except httpx.InvalidURL as error:
            raise click.ClickException(f"NOMAD_ADDR is not an address: {error}") from None
        except OSError as error:
            raise click.ClickException(f"NOMAD_CACERT, NOMAD_CLIENT_CERT or its key cannot be read: {error}") from None
        if not (token.isascii() and token.isprintable()):
            raise click.ClickException("NOMAD_TOKEN holds a character that no token has.")
        if variable("HTTP_AUTH"):
            user, _, password = variable("HTTP_AUTH").partition(":")
            self.http.auth = httpx.BasicAuth(user, password)

    async def get(self, route: str, **params: str) -> httpx.Response:
        sni = {"sni_hostname": name} if (name := variable("TLS_SERVER_NAME")) else {}
        timeout = httpx.Timeout(10, read=BLOCK_FOR + 30)
        reply = await self.http.get(f"/v1/{route}", params=params, extensions=sni, timeout=timeout)
        if not reply.is_success:
            why = ACL_HINT if reply.status_code == 403 else clipped(reply.text, 200)
            raise NomadError(f"it answered {reply.status_code}. {why}")
        return reply

    async def node(self) -> tuple[str, str]:
        """Returns the client's node id and its version of Nomad."""
        agent = msgspec.json.decode((await self.get("agent/self")).content, type=AgentSelf)
        if node := agent.stats.get("client", {}).get("node_id"):
            return node, agent.config.Version.Version if agent.config and agent.config.Version else ""
        raise NomadError("the agent at NOMAD_ADDR is not a client. Give the address of this machine's own.")

    async def allocations(self, node: str, after: str) -> tuple[list[LocalAllocation], str]:
        """Blocks until the node's allocations change after the index `after`, and returns them with the new index."""
        reply = await self.get(f"node/{node}/allocations", index=after, wait=f"{BLOCK_FOR}s")
        found = msgspec.json.decode(reply.content, type=list[LocalAllocation] | None)
        return found or [], reply.headers.get("X-Nomad-Index", "0")


def requests_in(allocation: LocalAllocation) -> Iterator[tuple[BoostableTask, BoostRequest | InvalidBoostRequest]]:
    """Yields the request of each task that has not ended. A task's meta overrides its group's, and that its job's."""
    job, states = allocation.Job, allocation.TaskStates or {}
    if job is None or allocation.ClientStatus in ("complete", "failed"):
        return
    for group in (group for group in job.TaskGroups or [] if group.Name == allocation.TaskGroup):
        for spec in group.Tasks or []:
            state = states.get(spec.Name, LocalTaskState()).State
            # A poststop task is pending for the allocation's whole life, which is too long to look out for its start.
            far_off = spec.Lifecycle and spec.Lifecycle.Hook == "poststop" and state != "running"
            if spec.Name in (GATE, KEEP_LOGS) or state == "dead" or far_off:
                continue
            task, in_docker = BoostableTask(allocation.ID, spec.Name), spec.Driver == "docker"
            try:
                if size := size_in((job.Meta or {}) | (group.Meta or {}) | (spec.Meta or {})):
                    yield task, BoostRequest(allocation.Namespace, allocation.JobID, group.Name, in_docker, size)
            except InvalidBoostRequest as error:
                yield task, error

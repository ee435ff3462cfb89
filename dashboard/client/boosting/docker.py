"""Finds the containers of Nomad's tasks, since Docker names a cgroup after the container alone."""

import json
import os

import click
import httpx
import msgspec

from dashboard.client.boosting.nomad import connect
from dashboard.client.boosting.task_meta import BoostableTask

LABEL = "com.hashicorp.nomad.alloc_id"


class DockerContainer(msgspec.Struct):
    Id: str
    Names: list[str] | None = None
    Labels: dict[str, str] | None = None


def client() -> httpx.AsyncClient:
    """Returns a client for Docker, which is not contacted until a Docker task asks for a boost."""
    address = os.environ.get("DOCKER_HOST", "").strip() or "unix:///var/run/docker.sock"
    try:
        return connect(address.replace("tcp://", "http://"))
    except httpx.InvalidURL as error:
        raise click.ClickException(f"DOCKER_HOST is not an address: {error}") from None


async def containers(docker: httpx.AsyncClient) -> dict[BoostableTask, str]:
    """Returns the id of each running container that Nomad both labelled and named, as TASK-ALLOCATION."""
    reply = await docker.get("/containers/json", params={"filters": json.dumps({"label": [LABEL]})})
    found = {}
    for container in msgspec.json.decode(reply.raise_for_status().content, type=list[DockerContainer]):
        allocation = (container.Labels or {}).get(LABEL)
        for name in container.Names or []:
            if allocation and name.endswith(f"-{allocation}"):
                found[BoostableTask(allocation, name.removeprefix("/").removesuffix(f"-{allocation}"))] = container.Id
    return found

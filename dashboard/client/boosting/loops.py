"""Runs the agent's four loops. Only `apply_boosts` touches cgroups, and it never waits on the network."""

import asyncio
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
import msgspec

from dashboard.client import server
from dashboard.client.boosting import docker
from dashboard.client.boosting.booster import Booster
from dashboard.client.boosting.nomad import LocalNomad, NomadError, requests_in
from dashboard.client.boosting.task_meta import BoostableTask, BoostRequest, CpuSize
from dashboard.client.nomad_versions import too_old
from dashboard.wording import printable

log = logging.getLogger(__name__)
TICK = 0.05
PAUSE = 2  # A failed request is tried again after this many seconds.
ASK_EVERY = 30  # An idle agent asks for the maximum this often, in seconds.
BATCH = 200


class AllowedBoost(msgspec.Struct):
    max_factor: float | None
    max_seconds: int | None


class ReportRefusal(Exception):
    pass


class Peer:
    """A peer is a service that the agent calls.

    Its error is logged when it begins, changes and ends, not at each try.
    """

    def __init__(self, name: str) -> None:
        self.name, self.last_error = name, ""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, OSError, msgspec.DecodeError, UnicodeError, NomadError, ReportRefusal) as error:
            last_error = printable(str(error)) or type(error).__name__
            if last_error != self.last_error:
                log.warning("Cannot use %s, and will keep trying: %s", self.name, last_error)
            self.last_error = last_error
        else:
            if self.last_error:
                log.info("%s answers again.", self.name)
            self.last_error = ""


async def apply_boosts(booster: Booster) -> None:
    while True:
        booster.step()
        await asyncio.sleep(TICK)


def note_node(booster: Booster, node: str, version: str) -> None:
    if node != booster.node:
        booster.node, booster.report_due = node, True
        log.info("Watching the tasks of node %s.", printable(node))
        if note := too_old(version):
            log.warning(note)


async def follow_nomad(booster: Booster, nomad: LocalNomad) -> None:
    peer, index = Peer("Nomad"), "0"
    mistakes: set[str] = set()
    while True:
        with peer.attempt():
            if index == "0":
                note_node(booster, *await nomad.node())
            allocations, index = await nomad.allocations(booster.node, index)
            found: dict[BoostableTask, BoostRequest | Exception] = {
                task: request for a in allocations for task, request in requests_in(a)
            }
            booster.watch({task: request for task, request in found.items() if isinstance(request, BoostRequest)})
            known, mistakes = (
                mistakes,
                {f"{task}: {request}" for task, request in found.items() if not isinstance(request, BoostRequest)},
            )
            for mistake in mistakes - known:
                log.warning("Not boosting %s.", printable(mistake))
        if peer.last_error:
            index = "0"
        await asyncio.sleep(PAUSE if peer.last_error else 0.2)


async def follow_docker(booster: Booster, client: httpx.AsyncClient) -> None:
    peer = Peer("Docker")
    while True:
        if booster.needs_container:
            with peer.attempt():
                booster.note_containers(await docker.containers(client))
        await asyncio.sleep(PAUSE if peer.last_error else 0.25)


async def report(booster: Booster, whywait: httpx.Client) -> None:
    """Reports active and ended boosts to whywait, and reads the operator's maximum from the reply."""
    state = booster.state
    node = state.unreported[0].node if state.unreported else booster.node
    ended = [boost for boost in state.unreported if boost.node == node][:BATCH]
    boosts = [*ended, *state.active[-BATCH:]] if node == booster.node else ended
    body = {"node": node, "boosts": [boost.report() for boost in boosts]}
    reply = await asyncio.to_thread(whywait.post, "boosts/report/", json=body)
    before = state.maximum
    if reply.is_success:
        allowed = msgspec.json.decode(reply.content, type=AllowedBoost)
        state.maximum = (
            CpuSize(allowed.max_factor, allowed.max_seconds) if allowed.max_factor and allowed.max_seconds else None
        )
    elif reply.status_code in (401, 403):
        state.maximum = None
    # A report that whywait can never take must not stand in the way of later ones.
    if reply.is_success or reply.status_code in (400, 413) or (reply.status_code == 404 and node != booster.node):
        sent = {boost.key for boost in ended}
        state.unreported = [boost for boost in state.unreported if boost.key not in sent]
    if ended or state.maximum != before:
        booster.save_journal()
    if not reply.is_success:
        raise ReportRefusal(server.complaint(reply))


async def keep_reporting(booster: Booster, whywait: httpx.Client) -> None:
    peer, next_at, logged = Peer("whywait"), 0.0, ""
    while True:
        if booster.node and (
            booster.report_due or booster.state.unreported or peer.last_error or time.monotonic() > next_at
        ):
            booster.report_due, next_at = False, time.monotonic() + ASK_EVERY
            with peer.attempt():
                await report(booster, whywait)
                if logged != (message := describe_maximum(booster.state.maximum)):
                    log.info(logged := message)
        await asyncio.sleep(PAUSE if peer.last_error else 0.1)


def describe_maximum(maximum: CpuSize | None) -> str:
    if maximum is None:
        return "Nothing is boosted until a maximum is set in whywait's admin, under Boosts."
    return f"A boost may be up to {maximum.factor:g} times, for up to {maximum.seconds:g} s."


async def serve(booster: Booster, nomad: LocalNomad, containers: httpx.AsyncClient, whywait: httpx.Client) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    booster.end_all("recovered")
    try:
        async with nomad.http, containers, asyncio.TaskGroup() as group:
            loops = [
                group.create_task(apply_boosts(booster)),
                group.create_task(follow_nomad(booster, nomad)),
                group.create_task(follow_docker(booster, containers)),
                group.create_task(keep_reporting(booster, whywait)),
            ]
            await stopping.wait()
            for loop in loops:
                loop.cancel()
    finally:
        booster.end_all("agent_stopped")
    if booster.state.unreported:
        with suppress(httpx.HTTPError, msgspec.DecodeError, ReportRefusal):
            await report(booster, whywait)

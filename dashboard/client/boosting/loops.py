"""The agent's four loops. Only `tend` touches cgroups, and it waits on no network."""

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
from dashboard.client.boosting.nomad import LocalNomad, NomadError, asks_in
from dashboard.client.boosting.task_meta import BoostableTask, BoostRequest, CpuSize
from dashboard.wording import printable

log = logging.getLogger(__name__)
TICK = 0.05
PAUSE = 2  # Seconds before trying again.
ASK_EVERY = 30  # Seconds between asks for the maximum, when nothing else happens.
BATCH = 200


class AllowedBoost(msgspec.Struct):
    max_factor: float | None
    max_seconds: int | None


class ReportRefusal(Exception):
    pass


class Peer:
    """Logs a peer's trouble when it begins, changes and ends, rather than at each try."""

    def __init__(self, name: str) -> None:
        self.name, self.trouble = name, ""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, OSError, msgspec.DecodeError, UnicodeError, NomadError, ReportRefusal) as error:
            trouble = printable(str(error)) or type(error).__name__
            if trouble != self.trouble:
                log.warning("Cannot use %s, and will keep trying: %s", self.name, trouble)
            self.trouble = trouble
        else:
            if self.trouble:
                log.info("%s answers again.", self.name)
            self.trouble = ""


async def tend(booster: Booster) -> None:
    while True:
        booster.step()
        await asyncio.sleep(TICK)


async def follow_nomad(booster: Booster, nomad: LocalNomad) -> None:
    peer, index = Peer("Nomad"), "0"
    mistakes: set[str] = set()
    while True:
        with peer.attempt():
            if index == "0" and (node := await nomad.node()) != booster.node:
                booster.node, booster.news = node, True
                log.info("Watching the tasks of node %s.", printable(node))
            allocations, index = await nomad.allocations(booster.node, index)
            found: dict[BoostableTask, BoostRequest | Exception] = {
                task: ask for a in allocations for task, ask in asks_in(a)
            }
            booster.watch({task: ask for task, ask in found.items() if isinstance(ask, BoostRequest)})
            known, mistakes = (
                mistakes,
                {f"{task}: {ask}" for task, ask in found.items() if not isinstance(ask, BoostRequest)},
            )
            for mistake in mistakes - known:
                log.warning("Not boosting %s.", printable(mistake))
        if peer.trouble:
            index = "0"
        await asyncio.sleep(PAUSE if peer.trouble else 0.2)


async def follow_docker(booster: Booster, client: httpx.AsyncClient) -> None:
    peer = Peer("Docker")
    while True:
        if booster.seeks_container:
            with peer.attempt():
                booster.note_containers(await docker.containers(client))
        await asyncio.sleep(PAUSE if peer.trouble else 0.25)


async def report(booster: Booster, whywait: httpx.Client) -> None:
    """Tells whywait of active and ended boosts, and hears the operator's maximum."""
    state = booster.state
    node = state.unreported[0].node if state.unreported else booster.node
    ended = [boost for boost in state.unreported if boost.node == node][:BATCH]
    boosts = [*ended, *state.active[-BATCH:]] if node == booster.node else ended
    body = {"node": node, "boosts": [boost.report() for boost in boosts]}
    reply = await asyncio.to_thread(whywait.post, "boosts/report/", json=body)
    before = state.maximum
    if reply.is_success:
        heard = msgspec.json.decode(reply.content, type=AllowedBoost)
        state.maximum = CpuSize(heard.max_factor, heard.max_seconds) if heard.max_factor and heard.max_seconds else None
    elif reply.status_code in (401, 403):
        state.maximum = None
    # A report that whywait can never take must not stand in the way of later ones.
    if reply.is_success or reply.status_code in (400, 413) or (reply.status_code == 404 and node != booster.node):
        sent = {boost.key for boost in ended}
        state.unreported = [boost for boost in state.unreported if boost.key not in sent]
    if ended or state.maximum != before:
        booster.remember()
    if not reply.is_success:
        raise ReportRefusal(server.complaint(reply))


async def keep_reporting(booster: Booster, whywait: httpx.Client) -> None:
    peer, next_at, said = Peer("whywait"), 0.0, ""
    while True:
        if booster.node and (booster.news or booster.state.unreported or peer.trouble or time.monotonic() > next_at):
            booster.news, next_at = False, time.monotonic() + ASK_EVERY
            with peer.attempt():
                await report(booster, whywait)
                if said != (words := allowance(booster.state.maximum)):
                    log.info(said := words)
        await asyncio.sleep(PAUSE if peer.trouble else 0.1)


def allowance(maximum: CpuSize | None) -> str:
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
                group.create_task(tend(booster)),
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

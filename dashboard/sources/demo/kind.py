"""Defines the demo source, which runs a simulated cluster in real time."""

import asyncio
import time
from functools import partial

from dashboard.facts import WorkKey
from dashboard.sources.base import Feed, Kind, Settings
from dashboard.sources.demo import sample_cluster
from dashboard.sources.demo.simulation import Simulation
from dashboard.sources.nomad.job_requests import is_nomad_job, read_job

HISTORY = 3 * 3600  # The first run simulates this many past seconds.
SERVICES_WITHIN = 2 * 3600  # The services are deployed over this many of the last ones.
INCIDENT_AFTER = 5000  # The incident begins when this many of them have passed, shortly before a node is drained.
INITIAL_BUILDS = 14
RELEASE_EVERY = 600  # Past releases give the line at the gate the run times for its estimates.


async def follow(settings: Settings, feed: Feed) -> None:
    """Runs the simulation. The first run starts some hours in the past, so that charts and failures have data."""
    history = 0 if await feed.has_failure(WorkKey("default", sample_cluster.CRASH.job, "main"), 0) else HISTORY
    simulation = Simulation(time.time() - history)
    services = sample_cluster.services()
    for number, spec in enumerate(reversed(services)):
        delay = max(history - SERVICES_WITHIN * (len(services) - number) / len(services), 0)
        simulation.after(delay, partial(simulation.deploy, spec))
    for delay in range(0, history, RELEASE_EVERY):
        simulation.after(delay, partial(simulation.submit_build, sample_cluster.RELEASE))
    if history:
        simulation.after(INCIDENT_AFTER, simulation.cause_incident)
    for _ in range(INITIAL_BUILDS):
        simulation.after(max(history - 45, 0), simulation.submit_build)
    while simulation.now < time.time() - 1:
        await feed.send(await asyncio.to_thread(simulation.run_until, min(simulation.now + 1800, time.time())))
    simulation.use_gate()
    await feed.send([*simulation.run_until(time.time()), simulation.region.census()])
    while True:
        for allocation, waiter in list(simulation.at_gate.items()):
            if await feed.ask_gate(waiter.work, allocation):
                simulation.admit(allocation)
        await feed.heard("A simulated cluster.")
        await asyncio.sleep(1)
        await feed.send(simulation.run_until(time.time()))


DEMO = Kind("demo", "Simulated cluster", follow=follow, simulated=True, read_job=read_job, recognises_job=is_nomad_job)

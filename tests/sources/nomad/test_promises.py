"""Verdicts and advice about room, held against what a real Nomad then does."""

import asyncio
import random
import re
import signal
from collections import Counter

import pytest

from dashboard import facts
from dashboard.sources.nomad import follow
from tests.sources.nomad.test_differential import picture_of
from tests.support.following import add_source, following, rows
from tests.support.nomad import job, silent_task
from tests.support.programs import eventually

pytestmark = pytest.mark.slow


def on(node):
    return [{"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": node}]


def placed(nomad, name):
    return [allocation for allocation in nomad.allocations(name) if allocation["DesiredStatus"] == "run"]


def submit(nomad, spec):
    """Runs a job, and returns whether Nomad left any of its copies unplaced."""
    route = f"evaluation/{nomad.run(spec)['EvalID']}"
    return bool(eventually(lambda: (found := nomad.get(route))["Status"] == "complete" and found).get("FailedTGAllocs"))


def remove(nomad, *names):
    for name in names:
        nomad.stop(name, purge="true")


def explanations(nomad):
    region = asyncio.run(picture_of(nomad))
    queues = [fact for fact in region.flush_facts() + region.flush_facts(final=True) if isinstance(fact, facts.Queue)]
    return {queue.work.job: queue.waits[0].explanation for queue in queues if queue.waits}


def test_a_stuck_job_starts_once_it_asks_for_what_the_advice_says(lab):
    nomad, rng, followed = lab(["", ""]), random.Random(13), Counter()
    for number, node in enumerate(("client-1", "client-2")):
        holder = silent_task(cpu=rng.randrange(500, 1200), memory=rng.randrange(500, 1200))
        assert not submit(nomad, job(f"holder-{number}", holder, type="service", Constraints=on(node)))
    for number in range(10):
        name, kind, count = f"stuck-{number}", *rng.choice([("batch", 1), ("service", 1), ("service", 3)])
        size = {"cpu": rng.choice([20, 1700, 2500]), "memory": rng.choice([32, 1700, 2500])}
        size["memory"] = 1700 if size == {"cpu": 20, "memory": 32} else size["memory"]
        assert submit(nomad, job(name, silent_task(**size), type=kind, count=count))
        found = explanations(nomad)[name]
        assert found.verdict == "needs_action"
        advised = re.search(r"With (.*?) or less it starts now", found.advice)[1]
        for amount, unit in re.findall(r"([\d,]+) (MHz|MB)", advised):
            size["cpu" if unit == "MHz" else "memory"] = int(amount.replace(",", ""))
        assert not submit(nomad, job(name, silent_task(**size), type=kind, count=count)), (found, size)
        eventually(lambda name=name, count=count: len(nomad.allocations(name, "running")) == count)
        followed.update([found.reason, count])
        remove(nomad, name)
    assert followed.keys() == {"capacity", "too_large", 1, 3}


def test_once_all_batch_work_has_ended_every_wait_that_was_to_clear_has(lab, tmp_path):
    nomad, rng, verdicts = lab(["", ""]), random.Random(5), Counter()
    for turn in range(3):
        done, counts = tmp_path / f"done-{turn}", {}
        script = f"until [ -e {done} ]; do sleep 0.3; done"
        for node in ("client-1", "client-2"):
            lasting = rng.randrange(200, 1200)
            for kind, made in (
                ("service", silent_task(memory=lasting)),
                ("batch", silent_task(script=script, memory=1900 - lasting)),
            ):
                assert not submit(nomad, job(f"{kind}-{node}-{turn}", made, type=kind, Constraints=on(node)))
        for number in range(6):
            kind = "service" if number < 2 else "batch"
            name, made = f"waits-{turn}-{number}", silent_task(memory=rng.randrange(300, 2000))
            made |= {} if kind == "service" else silent_task(script="true", memory=made["Resources"]["MemoryMB"])
            counts[name] = rng.choice([1, 2])
            assert submit(nomad, job(name, made, type=kind, count=counts[name]))
        said = {name: found.verdict for name, found in explanations(nomad).items() if name in counts}
        assert said.keys() == counts.keys()
        done.touch()
        for name in (name for name in said if said[name] == "clears"):
            eventually(lambda name=name, count=counts[name]: len(placed(nomad, name)) == count)
        eventually(
            lambda: all(a["JobType"] == "service" for a in nomad.get("allocations") if a["ClientStatus"] != "complete")
        )
        assert not [name for name in said if said[name] == "needs_action" and len(placed(nomad, name)) == counts[name]]
        verdicts.update(said.values())
        remove(nomad, *(row["ID"] for row in nomad.get("jobs")))
    assert min(verdicts["clears"], verdicts["needs_action"]) >= 3, verdicts


@pytest.mark.one_database
def test_reported_cases_of_waiting_for_room(lab, transactional_db, api, monkeypatch, tmp_path):
    monkeypatch.setattr(follow, "WATCH_EVERY", 0.5)
    nomad = lab(["client { cpu_total_compute = 60000 }"] * 2, server='server { heartbeat_grace = "10m" }')
    preemption = {"BatchSchedulerEnabled": True, "SystemSchedulerEnabled": True}
    nomad.put("operator/scheduler/configuration", {"PreemptionConfig": preemption})
    add_source("nomad", nomad.url)

    def answer(name, verdict, *phrases):
        def check():
            waits = rows(api, "waits", open="true", job=name, reason="capacity")
            assert waits
            wait = api.get(f"/api/v1/waits/{waits[0]['id']}/").json()
            text = " ".join([wait["summary"], wait["advice"], *(item["text"] for item in wait["evidence"])])
            assert (wait["verdict"], [phrase for phrase in phrases if phrase not in text]) == (verdict, []), text
            return wait

        return eventually(check)

    with following():
        submit(nomad, job("triple", silent_task(memory=1500), type="service", count=3))
        answer("triple", "needs_action", "triple itself", "Lowering its count to 2")
        assert [row["waiting"] for row in eventually(lambda: rows(api, "demand"))] == [1]
        remove(nomad, "triple")

        submit(nomad, job("tiny", silent_task(memory=16), type="service", Priority=1))
        submit(nomad, job("low", silent_task(memory=1800), type="service", count=2, Priority=1))
        submit(nomad, job("high", silent_task(memory=1000), type="service", Priority=100))
        wait = answer("high", "needs_action", "low (service, 1,800 MB)", "preemption for service jobs is off.")
        assert [(h["job"], h["memory"], h["cpu"], h["kind"]) for h in wait["holders"]] == [
            *[("low", 1800, 20, "service")] * 2,
            ("tiny", 16, 20, "service"),
        ]
        remove(nomad, "high", "low", "tiny")

        template = {"DestPath": "local/a", "EmbeddedTmpl": '{{ with nomadVar "nomad/jobs/holder" }}{{ .k }}{{ end }}'}
        blocked = silent_task(script="true", memory=320, Templates=[template])
        nomad.run(job("holder", blocked, ParameterizedJob={}, Constraints=on("client-2")))
        dispatches = [nomad.put("job/holder/dispatch", {})["DispatchedJobID"] for _ in range(6)]
        eventually(lambda: all(nomad.allocations(name) for name in dispatches))
        submit(nomad, job("victim", silent_task(memory=512), type="service", Constraints=on("client-2")))
        wait = answer("victim", "needs_action", "holder (6 batch copies, 1,920 MB, stuck: a template")
        assert {(holder["parent"], holder["stuck"]) for holder in wait["holders"]} == {("holder", "template")}
        nomad.put("var/nomad/jobs/holder", {"Items": {"k": "v"}})
        eventually(lambda: nomad.allocations("victim", "running"))
        remove(nomad, "victim", *dispatches)

        def small(number):
            made = silent_task(script=f"until [ -e {tmp_path}/{number} ]; do sleep 0.3; done", memory=600)
            return job(f"small-{number}", made, Priority=45, Constraints=on("client-2"))

        for number in range(3):
            submit(nomad, small(number))
        submit(nomad, job("big", silent_task(memory=1800), Priority=50, Constraints=on("client-2")))
        answer("big", "clears", "no waiting work in its pool outranks it", "Preemption does not apply")
        for number in range(3):
            submit(nomad, small(number + 3))
            answer(f"small-{number + 3}", "clears", "1 waiting copy in its pool outranks it")
            (tmp_path / str(number)).touch()
            eventually(lambda number=number: nomad.allocations(f"small-{number + 3}"))
        answer("big", "unknown", "Later work of lower priority has overtaken it 3 times", "keeps no room for it")
        remove(nomad, "big", *(f"small-{number}" for number in range(6)))

        cores = len(nomad.get(f"node/{nomad.node_id()}")["NodeResources"]["Cpu"]["ReservableCpuCores"] or ())
        if cores:  # A client that cannot use cgroups has no core to reserve.
            # Reserving every core fails while any other Nomad task runs on the machine, so these are only placed.
            for client in ("client-1", "client-2"):
                nomad.agents[client].send_signal(signal.SIGSTOP)
            pinned = silent_task() | {"Resources": {"Cores": cores, "MemoryMB": 16}}
            submit(nomad, job("cores-low", pinned, count=2, Priority=50))
            submit(nomad, job("cores-high", pinned, Priority=100))
            answer("cores-high", "clears", "whole core", "Nomad does not preempt for cores")

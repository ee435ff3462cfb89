"""The agent beside a real Nomad client."""

import os
from pathlib import Path

from dashboard.client.boosting.cgroups import CgroupTree
from dashboard.client.boosting.task_meta import BoostableTask
from tests.support.programs import eventually, missing


def require_cgroups():
    if os.geteuid() != 0 or not any(os.access(f"/sys/fs/cgroup/{n}", os.W_OK) for n in ("cpu", "cgroup.procs")):
        missing("Boosting a real task needs root and writable cgroups.")


def asking(factor, duration):
    return {"whywait_boost_factor": str(factor), "whywait_boost_duration": duration}


def set_maximum(product, factor, seconds):
    product.python(
        "from dashboard.boosts.models import Maximum, Source\n"
        f"Maximum.objects.create(source=Source.objects.get(), max_factor={factor}, max_seconds={seconds})"
    )


def start_agent(product, cluster, token, nomad_token=""):
    """It learns of tasks from that client alone, so it touches no other cgroups."""
    heard = product.log.read_text().count("A boost may be")
    nomad = {"NOMAD_ADDR": cluster.client_url(), "NOMAD_TOKEN": nomad_token}
    agent = product.spawn("agent", WHYWAIT_TOKEN=token, DOCKER_HOST=f"unix://{product.folder}/no-docker.sock", **nomad)
    eventually(lambda: product.log.read_text().count("A boost may be") > heard, 90)
    return agent


def weight_of(allocation, task="main"):
    tree = CgroupTree(Path("/sys/fs/cgroup"))
    files = [place / tree.layout.weight for place in tree.of_task(BoostableTask(allocation["ID"], task))]
    return next(int(file.read_text()) for file in files if file.exists())

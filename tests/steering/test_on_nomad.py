import json
import re

import pytest
from click.testing import CliRunner

from dashboard.client.inject import inject
from dashboard.client.job_parts import BUSY_KEY
from dashboard.sources.base import Refused, Settings
from dashboard.sources.nomad.steering import mark_busy
from tests.support.nomad import job, task
from tests.support.programs import ROOT, eventually

ONLY_FIRST = [{"LTarget": "${node.unique.name}", "RTarget": "client-1", "Operand": "="}]
TURN_ON = """
from dashboard.steering.models import Source, Steering
steering = Steering(source=Source.objects.get(), mark_after=1, clear_after=1)
steering.keep_token({token!r})
steering.save()
"""


@pytest.mark.slow
@pytest.mark.one_database
def test_placements_leave_a_node_with_a_line_unless_it_is_the_only_one(lab, product):
    cluster = lab(["", ""], acl=True)
    first, second = cluster.node_id("client-1"), cluster.node_id("client-2")
    writer = cluster.token_for("steer", 'node { policy = "write" }')["SecretID"]
    reader = cluster.token_for("read", re.search(r"```hcl\n(.*?)```", (ROOT / "docs/nomad.md").read_text(), re.S)[1])
    reader = reader["SecretID"]

    def marked():
        return {node for node in (first, second) if BUSY_KEY in cluster.get(f"node/{node}")["Meta"]}

    def placed(spec, *flags):
        if flags:
            result = CliRunner().invoke(inject, flags, input=json.dumps(spec), env={"WHYWAIT_URL": product.url})
            spec = json.loads(result.stdout)
        cluster.run(spec)
        return {allocation["NodeName"] for allocation in eventually(lambda: cluster.allocations(spec["ID"]))}

    settings = Settings(cluster.url, {"token": reader})
    with pytest.raises(Refused, match="node:write"):
        mark_busy(settings, reader, second, True)
    mark_busy(settings, writer, second, True)  # As if left by a whywait whose database is gone.
    placed(job("filler", task(cpu=900, memory=900), Constraints=ONLY_FIRST))
    eventually(lambda: marked() == {second})

    product.start(NOMAD_ADDR=cluster.url, NOMAD_TOKEN=reader)
    eventually(lambda: product.state("nomad") == "live")
    assert placed(job("before"), "--avoid-busy") == {"client-1"}
    product.python(TURN_ON.format(token=writer))
    product.api.post("limits/", json={"source": "nomad", "kind": "active", "per": "node", "max": 1}).raise_for_status()
    placed(job("gated", count=2, Constraints=ONLY_FIRST), "--gate")
    eventually(lambda: marked() == {first}, 90)

    assert placed(job("unsteered")) == {"client-1"}
    # Separate jobs: Nomad's wish to keep one group's copies apart can outweigh any affinity.
    for number in range(3):
        assert placed(job(f"steered-{number}"), "--avoid-busy") == {"client-2"}
    assert placed(job("nowhere-else", Constraints=ONLY_FIRST), "--avoid-busy") == {"client-1"}

    product.stop(kill=True)
    cluster.stop("gated")
    product.start(NOMAD_ADDR=cluster.url, NOMAD_TOKEN=reader)
    eventually(lambda: marked() == set(), 150)

from email.utils import formatdate

import httpx
import msgspec
import pytest

from dashboard.sources.base import Locator
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.submissions import submission_of


@pytest.mark.parametrize("nomads_time", [1_000_000_000, 4_000_000_000], ids=["far behind", "far ahead"])
@pytest.mark.parametrize(
    ("deployment", "failed_ago", "state"),
    [("running", 1, "waiting"), ("running", 60, "failed"), ("successful", 1, "failed")],
)
def test_a_failed_copy_is_not_final_until_its_deployment_has_had_time_to_retry_it(
    nomads_time, deployment, failed_ago, state
):
    place = {"ID": "a", "JobID": "api", "TaskGroup": "g", "NodeID": "n1", "JobVersion": 0}
    copy = wire.NomadAllocation(**place, ClientStatus="failed", ModifyTime=(nomads_time - failed_ago) * 10**9)
    rollout = wire.Deployment(ID="d", JobID="api", Status=deployment, TaskGroups={"g": wire.GroupDeployment()})
    job = wire.Job(ID="api", Type="service", TaskGroups=[wire.Group(Name="g")])
    bodies = {"api": job, "evaluations": [], "allocations": [copy], "deployments": [rollout]}

    def answer(request):
        body = msgspec.json.encode(bodies[request.url.path.rpartition("/")[2]])
        return httpx.Response(200, content=body, headers={"Date": formatdate(nomads_time, usegmt=True)})

    with httpx.Client(base_url="http://127.0.0.1", transport=httpx.MockTransport(answer)) as client:
        assert submission_of(client, Locator(namespace="default", job="api")).state == state

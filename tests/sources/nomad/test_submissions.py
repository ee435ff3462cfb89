import time

import pytest

from dashboard.sources.nomad import wire
from dashboard.sources.nomad.submissions import SubmittedJob


@pytest.mark.parametrize(
    ("deployment", "failed_ago", "state"),
    [("running", 1, "waiting"), ("running", 60, "failed"), ("successful", 1, "failed")],
)
def test_a_failed_copy_is_not_final_until_its_deployment_has_had_time_to_retry_it(deployment, failed_ago, state):
    group, failed_at = wire.Group(Name="g"), int((time.time() - failed_ago) * 1e9)
    place = {"ID": "a", "JobID": "api", "TaskGroup": "g", "NodeID": "n1", "JobVersion": 0}
    copy = wire.NomadAllocation(**place, ClientStatus="failed", ModifyTime=failed_at)
    rollout = wire.Deployment(ID="d", JobID="api", Status=deployment, TaskGroups={"g": wire.GroupDeployment()})
    assert SubmittedJob(wire.Job(ID="api", Type="service"), [], [copy], [rollout]).judge([group]).state == state

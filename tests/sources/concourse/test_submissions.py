"""`whywait wait` on a replayed Concourse."""

import pytest
from click import ClickException

from dashboard.client.wait import SubmissionFollower
from tests.support.programs import eventually


def test_the_newest_build_is_judged_although_it_was_heard_of_first(replay, follow):
    server = replay("capacity", 4)
    builds = server.body("/api/v1/builds")
    last = next(build for build in builds if build.get("job_name") == "docs")
    later = [last | {"id": number, "name": str(number), "status": "aborted"} for number in (1000, 999)]
    server.answer("/api/v1/builds", [later[0], later[1] | {"status": "succeeded"}, *builds])
    following = follow(server)
    eventually(lambda: len(following.rows("work", job="shop/docs")) == 3)
    job = f"{server.url}/teams/main/pipelines/shop/jobs/docs"
    for text, state in ("shop/docs", "stopped"), (job, "stopped"), (f"{job}/builds/{last['name']}", "succeeded"):
        [found] = following.rows("submissions", q=text)
        assert found["state"] == state, text


def test_a_pipeline_is_not_judged_by_one_of_its_jobs(replay, follow):
    server = replay("capacity", 1)
    following = follow(server)
    following.why("shop/docs"), following.why("shop/e2e")
    found = following.rows("submissions", q=f"{server.url}/teams/main/pipelines/shop")
    with pytest.raises(ClickException, match="Several jobs match: shop/docs, shop/e2e"):
        SubmissionFollower(None, {}, None).choose(found)

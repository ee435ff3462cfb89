import pytest
from django.apps import apps

from dashboard import facts
from tests.sources.concourse.following import expected
from tests.support.concourse import RECORDINGS
from tests.support.programs import eventually

NAMES = sorted(path.parent.name for path in RECORDINGS.glob("*/expected.json"))
LATER = [(name, number) for name in NAMES for number in range(1, len(expected(name)))]
USUAL_POLL = 2


def unfinished(server):
    builds = [build for build in server.body("/api/v1/builds") if build["name"] != "check"]
    return {build["id"]: build["status"] for build in builds if build["status"] in ("pending", "started")}


def check_streams(server):
    followed = sorted(int(stream.path.split("/")[-2]) for stream in list(server.streams))
    started = [pk for pk, status in unfinished(server).items() if status == "started"]
    readable = [pk for pk in started if server.recorded(f"/api/v1/builds/{pk}/events")["status"] == 200]
    assert followed == sorted(readable)
    return True


@pytest.mark.parametrize("name", NAMES)
def test_each_moment_is_shown_as_it_comes(name, replay, follow):
    server = replay(name)
    following = follow(server)
    for number, moment in enumerate(expected(name)):
        server.moment = number
        following.shows(moment)
        eventually(lambda: check_streams(server))
    if "source" not in moment:
        following.polls(5)
        asked, polled, told = len(server.requests), following.reports, len(following.sent)
        following.polls(6)
        seconds = (following.reports - polled) * USUAL_POLL
        assert len(server.requests) - asked <= seconds * (2 + len(unfinished(server)))
        assert [fact for fact in following.sent[told:] if not isinstance(fact, facts.Census)] == []
        following.check(moment)
    assert server.requests.count("/sky/issuer/token") == 1
    assert "FAKE-" not in repr(following.sent)
    assert "FAKE-" not in repr([list(model.objects.values()) for model in apps.get_models()])


@pytest.mark.parametrize(("name", "number"), LATER)
@pytest.mark.one_database
def test_a_first_connection_shows_the_moment(name, number, replay, follow):
    moment = expected(name)[number]
    if name == "failures":
        # The exit code was reaped with the events, and the last moment has no pipeline left.
        moment["failures"] = [{**f, "exit_code": None} if f["job"] == "shop/unit" else f for f in moment["failures"]]
        moment["failures"] *= number < 3
    following = follow(replay(name, number))
    following.becomes(moment.get("source", "live"))
    following.shows(moment)

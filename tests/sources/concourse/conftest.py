from contextlib import ExitStack

import pytest

from dashboard.sources.concourse import api as concourse_api
from dashboard.sources.concourse import connector, pipelines, watch
from tests.sources.concourse.following import Following
from tests.support.concourse import Replay


@pytest.fixture
def replay():
    concourse_api.session_of.cache_clear()
    with ExitStack() as stack:

        def serve(recording, moment=0):
            server = stack.enter_context(Replay(recording))
            server.moment = moment
            return server

        yield serve


@pytest.fixture
def follow(transactional_db, api, replay, monkeypatch):
    """Follows a replay, at twenty times the usual pace."""
    monkeypatch.setattr(connector, "POLL", connector.POLL / 20)
    monkeypatch.setattr(watch, "PAUSE", watch.PAUSE / 20)
    monkeypatch.setattr(watch, "QUIET", watch.QUIET / 2)
    monkeypatch.setattr(pipelines, "RESOURCES_LAST", pipelines.RESOURCES_LAST / 20)
    with ExitStack() as stack:

        def start(server, *arguments, **fields):
            following = Following(api, server.url, *arguments, **fields)
            stack.callback(following.stop)
            return following

        yield start

"""Cases that a lab cannot produce, made by editing recorded payloads to match Nomad's source."""

import json

import pytest

from dashboard.follow.importing import import_stream
from dashboard.sources.nomad.replay import Replay
from tests.support.following import rows
from tests.support.recordings import stream_of


def import_edited(name, topic, edit):
    """Imports a recording after calling `edit` on each of its objects of one topic."""
    lines = [json.loads(line) for line in stream_of(name)]
    for event in (event for line in lines for event in line.get("Events", ())):
        if event["Topic"] == topic:
            edit(event["Payload"][topic])
    import_stream("edited", "nomad", Replay(), [json.dumps(line).encode() for line in lines])


@pytest.mark.parametrize(("mode", "reason"), [("none", "capacity"), ("cni/mesh", "constraint")])
def test_the_network_mode_none_fits_every_node(api, mode, reason):
    import_edited("memory_exhausted", "Job", lambda job: job["TaskGroups"][0].update(Networks=[{"Mode": mode}]))
    assert [wait["reason"] for wait in rows(api, "waits", open="true")] == [reason]

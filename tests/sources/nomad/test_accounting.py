"""How much room a group with lifecycle tasks takes, which differs between versions of Nomad."""

import asyncio

import pytest

from dashboard.sources.base import Settings
from dashboard.sources.nomad.api import NomadApi
from dashboard.sources.nomad.cluster import Cluster
from dashboard.sources.nomad.http import connect
from tests.support.following import add_source, following, rows
from tests.support.nomad import VERSIONS, Lab, job, task
from tests.support.programs import eventually


@pytest.mark.parametrize(
    ("versions", "old"),
    [
        *(([version], True) for version in ("1.7.7", "1.8.4", "1.9.1", "1.9.0-beta.1")),
        *(([version], False) for version in ("1.7.15+ent", "1.8.7+ent", "1.9.2", "1.10.0-dev", "2.0.5", "", "odd")),
        (["1.9.7", "1.7.7"], False),
        (["1.7.7", "1.9.7"], False),
    ],
)
def test_the_newest_agent_tells_how_tasks_are_added_up(versions, old):
    cluster = Cluster()
    for version in versions:
        cluster.note_version(version)
    assert cluster.old_accounting == old


async def server_versions(url):
    async with connect(Settings(url)) as client:
        return await NomadApi(client, Settings(url)).server_versions()


@pytest.mark.one_database
@pytest.mark.parametrize("version", VERSIONS)
def test_lifecycle_tasks_take_the_room_that_nomad_gives_them(transactional_db, api, tmp_path, version):
    nomad, old = Lab(tmp_path, version=version), version == "1.7.7"
    try:
        assert asyncio.run(server_versions(nomad.url)) == {nomad.get("nodes")[0]["Version"]}
        nomad.run(job("holder", task(memory=100), task("after", memory=900, Lifecycle={"Hook": "poststart"})))
        eventually(lambda: nomad.allocations("holder"))
        sidecar = task("sidecar", memory=500, Lifecycle={"Hook": "prestart", "Sidecar": True})
        nomad.run(job("late", task(), sidecar, task("last", memory=1500, Lifecycle={"Hook": "poststop"})))
        add_source("nomad", nomad.url)
        with following():
            [wait] = eventually(lambda: rows(api, "waits", job="late", reason="capacity"))
        needed, free = ("2,000", "1,948") if old else ("1,500", "1,048")
        assert f"needs {needed} MB of memory; client-1 has {free} MB free" in wait["summary"]
    finally:
        nomad.close()

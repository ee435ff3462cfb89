"""Links to Nomad's pages, and reaching Nomad through a Unix socket."""

import threading
from socketserver import ThreadingUnixStreamServer

import pytest

from dashboard.ingest import ingest
from dashboard.ledger.models import WorkRecord
from dashboard.sources.base import Locator, SourceError
from dashboard.sources.nomad.kind import from_environment, locate
from tests.support.facts import queue
from tests.support.following import add_source, following, rows
from tests.support.programs import eventually
from tests.support.recordings import Handler, Recorded


@pytest.mark.parametrize(("options", "query"), [({}, ""), ({"region": "eu west", "token": "t"}, "?region=eu+west")])
def test_a_link_names_the_region_of_its_source(db, options, query):
    ingest(add_source("nomad", "https://nomad.example.invalid", **options).pk, [queue(0)])
    work = WorkRecord.objects.get()
    assert work.link == f"https://nomad.example.invalid/ui/jobs/build@default{query}"
    assert locate(work.link) == Locator("default", "build")


def test_nomad_is_followed_through_a_unix_socket(transactional_db, api, tmp_path_factory):
    path = tmp_path_factory.mktemp("socket") / "api.sock"
    settings = from_environment({"NOMAD_ADDR": f"unix://{path}"})
    with (
        Recorded("missing_driver") as nomad,
        ThreadingUnixStreamServer(str(path), lambda request, peer, _: Handler(request, peer, nomad)) as listener,
    ):
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        add_source("nomad", settings.address)
        try:
            with following():
                eventually(lambda: rows(api, "waits", reason="driver"))
        finally:
            listener.shutdown()
    assert {work.link for work in WorkRecord.objects.all()} == {""}


def test_a_socket_address_needs_a_whole_path():
    with pytest.raises(SourceError, match="unix:///"):
        from_environment({"NOMAD_ADDR": "unix://api.sock"})

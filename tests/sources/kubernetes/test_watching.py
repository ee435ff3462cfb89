"""One resource's list and watch against the real API server. After each fault, it must agree with a fresh list."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from dashboard.sources.base import Unreachable
from dashboard.sources.kubernetes import watching
from dashboard.sources.kubernetes.kind import from_environment
from dashboard.sources.kubernetes.watching import ListEnd, ResourceWatcher
from dashboard.sources.kubernetes.wire import RESOURCES
from tests.support.kubernetes import SHARES_THE_LAB, manifest, node
from tests.support.kubernetes_proxy import FaultyProxy
from tests.support.programs import eventually

pytestmark = SHARES_THE_LAB
EXPIRED = {"kind": "Status", "status": "Failure", "reason": "Expired", "code": 410, "message": "too old"}


@pytest.fixture
def proxy(kubernetes, monkeypatch):
    monkeypatch.setattr(watching, "PAGE_SIZE", 2)
    monkeypatch.setattr(watching, "SHORTEST_PAUSE", 0.05)
    for number in range(5):
        kubernetes.create(node(f"n{number}"))
    proxy = FaultyProxy(kubernetes)
    yield proxy
    proxy.close()


class NodeCopy:
    """Keeps what a watcher reports of the nodes."""

    def __init__(self, settings):
        self.versions, self.lists = {}, 0
        self.watcher = ResourceWatcher(settings, RESOURCES["nodes"], self.take, asyncio.Lock())

    async def take(self, news):
        if isinstance(news, ListEnd):
            self.versions = {uid: version for uid, version in self.versions.items() if uid in news.uids}
            self.lists += 1
        elif news.deleted:
            self.versions.pop(news.object.metadata.uid, None)
        else:
            self.versions[news.object.metadata.uid] = news.object.metadata.resource_version

    def agrees_with(self, lab, but=""):
        listed = [item["metadata"] for item in lab.get("/api/v1/nodes")["items"]]
        fresh = {each["uid"]: each["resourceVersion"] for each in listed if each["name"] != but}
        return eventually(lambda: self.lists and self.versions == fresh)


@contextmanager
def watched(settings):
    copy, loop = NodeCopy(settings), asyncio.new_event_loop()
    task = loop.create_task(copy.watcher.run())

    def main():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()

    (thread := threading.Thread(target=main)).start()
    try:
        yield copy
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()


def change_nodes(lab):
    lab.create(node("new"))
    lab.patch(node("n0"), spec={"unschedulable": True})
    lab.delete(node("n1"))


def error_event(request):
    return request.answer(200, json.dumps({"type": "ERROR", "object": EXPIRED}).encode() + b"\n")


WATCH_FAULTS = {
    "410": (lambda request: request.answer(410, EXPIRED), 2),
    "410 as an event": (error_event, 2),
    "not JSON": (lambda request: request.answer(200, b"<html>\n"), 2),
    "endless line": (lambda request: request.answer(200, b" " * 200_000) and request.server.closing.wait(), 2),
    "silent": (lambda request: request.hang(), 2),
    "cut in a line": (lambda request: request.answer(200, b'{"type": "ADD', Content_Length="100"), 1),
    "dropped": (lambda request: True, 1),
    "429": (lambda request: request.answer(429, Retry_After="1"), 1),
}


@pytest.mark.parametrize(("fault", "lists"), WATCH_FAULTS.values(), ids=WATCH_FAULTS)
def test_changes_during_a_broken_watch_are_not_lost(kubernetes, proxy, monkeypatch, fault, lists):
    if fault is WATCH_FAULTS["silent"][0]:
        monkeypatch.setattr(watching, "WATCH_SECONDS", 1)
        monkeypatch.setattr(watching, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(watching, "LONGEST_LINE", 100_000)
    changed = threading.Event()
    proxy.fail_once(lambda request: request.watch, lambda request: changed.wait() and fault(request))
    with watched(proxy.settings) as copy:
        copy.agrees_with(kubernetes)
        change_nodes(kubernetes)
        changed.set()
        copy.agrees_with(kubernetes)
        eventually(lambda: copy.watcher.behind_since is None)
    assert copy.lists >= 2 if lists == 2 else copy.lists == 1


def test_a_watch_resumes_from_its_bookmark(kubernetes, proxy, monkeypatch):
    monkeypatch.setattr(watching, "WATCH_SECONDS", 4)
    seen = []
    proxy.fault = lambda request: request.watch and request.forward(lambda line: seen.append(json.loads(line)) or line)
    with watched(proxy.settings) as copy:
        copy.agrees_with(kubernetes)
        kubernetes.create(manifest("v1", "ConfigMap", "moves-the-version-on"))
        change_nodes(kubernetes)

        def resumed():
            marks = {event["object"]["metadata"]["resourceVersion"] for event in seen if event["type"] == "BOOKMARK"}
            return marks & {request.query.get("resourceVersion") for request in proxy.requests}

        eventually(resumed)
        copy.agrees_with(kubernetes)
    assert copy.lists == 1


def test_watches_that_always_end_at_once_give_way_to_lists(kubernetes, proxy):
    proxy.fault = lambda request: request.watch and request.answer(200)
    with watched(proxy.settings) as copy:
        copy.agrees_with(kubernetes)
        change_nodes(kubernetes)
        copy.agrees_with(kubernetes)
    assert len(proxy.requests) < 30


def test_a_list_starts_again_when_its_page_token_expires(kubernetes, proxy):
    def expire(request):
        change_nodes(kubernetes)
        return request.answer(410, EXPIRED)

    proxy.fail_once(lambda request: "continue" in request.query, expire)
    with watched(proxy.settings) as copy:
        eventually(lambda: copy.lists)
        copy.agrees_with(kubernetes)
    assert [request.query["limit"] for request in proxy.requests if not request.watch] == ["2", "2", "4", "4"]


def test_retry_after_is_obeyed(kubernetes, proxy):
    times = []
    proxy.fault = lambda request: (
        times.append(time.monotonic()) or (not times[1:] and request.answer(429, Retry_After="2"))
    )
    with watched(proxy.settings) as copy:
        copy.agrees_with(kubernetes)
    assert times[1] - times[0] >= 2


def empty_page(token):
    return {"metadata": {"resourceVersion": "1", "continue": token}, "items": []}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda request: request.answer(200, empty_page("same")), "does not end"),
        (lambda request: request.answer(200, empty_page(str(len(request.server.requests)))), "does not end"),
        (lambda request: "continue" in request.query and request.answer(410, EXPIRED), "keeps expiring"),
        (lambda request: request.answer(200, b"<html>"), "does not answer /api/v1/nodes as Kubernetes does"),
        (lambda request: request.answer(200, {}), "does not answer"),
        (lambda request: request.answer(302, Location="/"), "answered 302"),
        (lambda request: request.answer(500, {"message": "etcd is down"}), "500 to /api/v1/nodes: etcd is down"),
    ],
    ids=range(7),
)
def test_a_list_that_cannot_be_finished_ends_nothing(proxy, monkeypatch, fault, message):
    monkeypatch.setattr(watching, "MOST_PAGES", 10)
    monkeypatch.setattr(watching, "PAGE_SIZE", 1)
    proxy.fault, copy = fault, NodeCopy(proxy.settings)
    with pytest.raises(Unreachable, match=message):
        asyncio.run(copy.watcher.run())
    assert copy.lists == 0


def test_one_odd_object_does_not_cost_the_rest(kubernetes, proxy):
    kubernetes.patch(node("n2"), spec={"unschedulable": True})
    proxy.fault = lambda request: request.forward(lambda line: line.replace('"unschedulable":true', '"taints":7'))
    with watched(proxy.settings) as copy:
        copy.agrees_with(kubernetes, but="n2")
        assert copy.watcher.unreadable == {"nodes/n2"}
        kubernetes.patch(node("n2"), spec={"unschedulable": False})
        change_nodes(kubernetes)
        copy.agrees_with(kubernetes, but="n0")
    assert (copy.watcher.unreadable, copy.lists) == ({"nodes/n0"}, 1)


@pytest.mark.parametrize("way", ["token", "tokenFile", "exec"])
def test_a_refused_token_is_replaced_without_a_new_list(kubernetes, proxy, tmp_path, way):
    def hand_out(token):
        (tmp_path / "token").write_text(token)
        (tmp_path / "credential").write_text(json.dumps({"status": {"token": token}}))
        ways = {"token": token, "tokenFile": "token", "exec": {"command": "cat", "args": [f"{tmp_path}/credential"]}}
        (tmp_path / "config").write_text(kubernetes.kubeconfig_for({way: ways[way]}, server=proxy.url))

    def rotate(request):
        hand_out(kubernetes.reader_token)
        request.headers.replace_header("Authorization", "Bearer expired")
        return request.forward()

    hand_out(kubernetes.token_of("whywait", "whywait", expirationSeconds=3600))
    proxy.fail_once(lambda request: request.watch, rotate)
    with watched(from_environment({"WHYWAIT_KUBECONFIG": str(tmp_path / "config")})) as copy:
        copy.agrees_with(kubernetes)
        change_nodes(kubernetes)
        copy.agrees_with(kubernetes)
    assert (proxy.requests[-1].headers["Authorization"], copy.lists) == (f"Bearer {kubernetes.reader_token}", 1)

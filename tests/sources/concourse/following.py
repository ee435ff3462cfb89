"""The real connector and follower, on a thread of the test's own process."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import suppress

from dashboard.follow.follower import Follower
from dashboard.ledger import encryption
from dashboard.ledger.models import Source
from tests.support.concourse import RECORDINGS
from tests.support.programs import eventually

LOGIN = {"username": "whywait", "password": "whywait"}


def expected(recording):
    return json.loads((RECORDINGS / recording / "expected.json").read_text())


class Following(Follower):
    def __init__(self, api, address, name="concourse", options=LOGIN, **fields):
        described = {"kind": "concourse", "address": address, "sealed_options": encryption.encrypt(options), **fields}
        source, _ = Source.objects.update_or_create(name=name, defaults=described)
        Source.objects.filter(pk=source.pk).update(follower="test", lease_until=4e9, reported_state="connecting")
        super().__init__(source, "test")
        self.api, self.sent, self.reports = api, [], 0
        self.loop = asyncio.new_event_loop()
        self.task = self.loop.create_task(self.run())
        self.thread = threading.Thread(target=self.turn)
        self.thread.start()

    def turn(self):
        with suppress(asyncio.CancelledError):
            self.loop.run_until_complete(self.task)
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.run_until_complete(self.loop.shutdown_default_executor())

    def stop(self):
        if self.thread.is_alive():
            self.loop.call_soon_threadsafe(self.task.cancel)
            self.thread.join()
            self.loop.close()

    async def send(self, stated):
        await super().send(stated)
        self.sent += stated

    async def heard(self, detail=""):
        await super().heard(detail)
        self.reports += 1

    def polls(self, count, seconds=45):
        until = self.reports + count
        eventually(lambda: self.reports >= until, seconds, every=0.02)

    def stated(self, kind):
        return [fact for fact in self.sent if isinstance(fact, kind)]

    def rows(self, route, **filters):
        query = {"source": self.source.name, "limit": 1000, **filters}
        return self.api.get(f"/api/v1/{route}/", query).json()["results"]

    @property
    def state_and_detail(self):
        return Source.objects.get(pk=self.source.pk).state_and_detail

    def becomes(self, state, seconds=45):
        eventually(lambda: self.state_and_detail[0] == state, seconds)
        return self.state_and_detail[1]

    def why(self, job, **filters):
        [wait] = eventually(lambda: self.rows("waits", open="true", job=job, **filters))
        return self.api.get(f"/api/v1/waits/{wait['id']}/").json()

    def failure(self, job):
        [failure] = eventually(lambda: self.rows("failures", job=job))
        return self.api.get(f"/api/v1/failures/{failure['id']}/").json()

    def check(self, moment):
        assert self.state_and_detail[0] == moment.get("source", "live"), self.state_and_detail
        if "waits" not in moment:
            return True
        waits = self.rows("waits", open="true")
        columns = ("namespace", "job", "name", "reason", "count")
        found = {tuple(wait[column] for column in columns): wait["summary"].lower() for wait in waits}
        wanted = {tuple(wait[column] for column in columns): wait["mentions"] for wait in moment["waits"]}
        assert sorted(found) == sorted(wanted), (found, wanted)
        assert len(waits) == len(wanted), waits
        for key, mentions in wanted.items():
            assert all(mention.lower() in found[key] for mention in mentions), (found[key], mentions)
        nodes = {node["name"]: {n: node[n] for n in ("starting", "held", "running")} for node in self.rows("nodes")}
        assert nodes == moment["nodes"], nodes
        failures = [(failure["job"], failure["exit_code"]) for failure in self.rows("failures")]
        assert Counter(failures) == Counter((f["job"], f["exit_code"]) for f in moment["failures"]), failures
        return True

    def shows(self, moment):
        eventually(lambda: self.check(moment))

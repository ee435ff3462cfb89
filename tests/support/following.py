import asyncio
import threading
from contextlib import contextmanager, suppress

from dashboard.common import live
from dashboard.follow.supervisor import supervise
from dashboard.ledger import encryption
from dashboard.ledger.models import Source


def add_source(name, address, kind="nomad", **options):
    return Source.objects.create(name=name, kind=kind, address=address, sealed_options=encryption.encrypt(options))


@contextmanager
def following():
    """Runs the real followers on a thread of the test's process. It needs `transactional_db`."""
    loop = asyncio.new_event_loop()

    async def run():
        async with live.serving():
            await supervise(set())

    def main():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.run_until_complete(loop.shutdown_default_executor())
        loop.close()

    task, thread = loop.create_task(run()), threading.Thread(target=main)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()


def rows(api, route, **filters):
    reply = api.get(f"/api/v1/{route}/", {"limit": 1000, **filters})
    assert reply.status_code == 200, reply.content
    return reply.json()["results"]


def state_of(api, name):
    return api.get(f"/api/v1/sources/{name}/").json()

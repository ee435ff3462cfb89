"""All live pages share one budget, and say so when it leaves them behind."""

import asyncio
import json
import threading
import zlib

from dashboard.common import live
from dashboard.common.viewer import READER
from dashboard.web import broadcast, rendering


def on_a_new_loop(coroutine):
    """Playwright may have left a loop running on this thread."""
    results = []
    thread = threading.Thread(target=lambda: results.append(asyncio.run(asyncio.wait_for(coroutine, 60))))
    thread.start()
    thread.join()
    return results[0]


def test_a_page_that_was_just_opened_goes_first_and_one_that_was_closed_is_skipped():
    async def scenario():
        renderer, order = rendering.Renderer(), []
        pages = {"old": False, "closed": False, "older": False, "new": True}
        results = {
            name: renderer.submit(lambda name=name: order.append(name), first=new) for name, new in pages.items()
        }
        results.pop("closed").cancel()
        await asyncio.gather(*results.values())
        return order

    assert on_a_new_loop(scenario()) == ["new", "old", "older"]


def test_a_page_that_waits_for_its_turn_says_so_until_it_is_rendered(monkeypatch):
    monkeypatch.setattr(broadcast, "LONGEST_GAP", 0.01)
    monkeypatch.setattr(broadcast, "renderer", rendering.Renderer())
    monkeypatch.setattr(broadcast.LivePage, "fragments", lambda *_: {"live": "fresh"})

    async def scenario():
        release = threading.Event()
        broadcast.renderer.submit(release.wait, first=True)
        async with live.serving():
            with broadcast.watching("/", READER) as (page, news):
                await news.wait()
                notice = page.notice
                release.set()
                while not page.latest:
                    await asyncio.sleep(0.001)
                return [json.loads(zlib.decompress(message)) for message in (notice, page.latest)]

    notice, update = on_a_new_loop(scenario())
    assert "behind" in notice
    assert "behind" in update
    assert update["fragments"] == {"live": "fresh"}

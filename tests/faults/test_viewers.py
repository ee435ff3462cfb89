import random
import socket
import zlib
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from websockets.sync.client import connect

from tests.support.events import lines, waiting

STUCK = 100
UPDATES = 50


@contextmanager
def open_socket(product, **options):
    headers = {"Cookie": f"whywait_session={product.cookie}"}
    url = f"ws://127.0.0.1:{product.port}/ws/"
    with connect(
        url, origin=product.url, additional_headers=headers, max_size=None, ping_interval=None, **options
    ) as viewer:
        viewer.send("/")
        yield viewer


@pytest.mark.one_database
@pytest.mark.slow
def test_viewers_that_stop_reading_hold_bounded_memory_and_hold_up_nobody(product):
    noise = random.Random(1)  # Text that does not compress, to make the updates large.
    client = product.client(product.token("ingest", source="ci"))
    server = psutil.Process(product.start().pid)
    texts = ({field: noise.randbytes(125).hex() for field in ("namespace", "job", "name", "detail")} for _ in range(49))
    client.post("events/", content=lines(*(waiting(1, **fields) for fields in texts))).raise_for_status()

    def updates(viewer, numbers):
        for number in numbers:
            client.post(
                "events/", content=lines(waiting(number / 1000, "probe", detail=f"news-{number}."))
            ).raise_for_status()
            while f"news-{number}." not in zlib.decompress(page := viewer.recv(60)).decode():
                pass
        return len(page)

    with ExitStack() as stack:
        reader = stack.enter_context(open_socket(product))
        size = updates(reader, range(5))
        before = server.memory_info().rss
        for _ in range(STUCK):
            plug = stack.enter_context(socket.socket())
            plug.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            plug.connect(("127.0.0.1", product.port))
            stack.enter_context(open_socket(product, sock=plug, max_queue=1, close_timeout=0))
            stack.callback(plug.shutdown, socket.SHUT_RDWR)
        updates(reader, range(5, 5 + UPDATES))
        assert size > 20_000
        assert server.memory_info().rss - before < STUCK * size * UPDATES / 8

"""The gate in real server processes."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.limits.support import open_request
from tests.support.postgres import Postgres
from tests.support.product import Product
from tests.support.programs import eventually, free_port


def acquire(client, allocation, wait=0, **more):
    body = {"job": "build", "name": allocation, "allocation": allocation, "node": "n1"} | more
    return client.post("gate/acquire/", params={"wait": wait}, json=body)


def release(client, allocation):
    client.post("gate/release/", json={"allocation": allocation}).raise_for_status()


def add_limit(product, per, most):
    body = {"source": "ci", "kind": "active", "per": per, "max": most}
    return product.api.post("limits/", json=body).raise_for_status().json()["id"]


def in_line(product):
    return {row["allocation"]: row for row in product.rows("gate/tickets", stage="waiting")}


def test_a_request_stays_open_and_the_line_outlives_a_kill(product):
    token = product.token("gate", source="ci")
    client = product.client(token)
    product.start()
    limit = add_limit(product, "node", 1)
    assert acquire(client, "a").json() == {"node": "n1"}
    assert acquire(client, "b", wait=0.2).json()["position"] == 1
    assert acquire(client, "c").json()["position"] == 2
    assert client.post("gate/acquire/", json={"job": "x" * 2**20}).status_code == 413
    assert product.client("wrong").post("gate/acquire/", json={}).status_code == 401

    product.stop(kill=True)
    product.start()
    assert {name: acquire(client, name).json().get("position") for name in "cba"} == {"c": 2, "b": 1, "a": None}

    def waiting(name, **more):
        before = in_line(product).get(name)
        reply = pool.submit(acquire, client, name, 50, **more)
        eventually(lambda: in_line(product).get(name) != before)
        return reply

    with ThreadPoolExecutor() as pool:
        b, c, d, e = waiting("b"), waiting("c"), waiting("d", ttl=0.5), waiting("e")
        release(client, "a")
        assert b.result().json() == {"node": "n1"}
        release(client, "c")
        assert c.result().status_code == 409
        assert not d.done()
        product.api.patch(f"limits/{limit}/", json={"max": 2})
        assert [d.result().status_code, e.result().status_code] == [200, 200]
        assert product.rows("gate/tickets", allocation="d")[0]["ending"] == "lapsed"

    threads = psutil.Process(product.server.pid).num_threads()
    crowd = [open_request(product, token, f"w{number}") for number in range(60)]
    before = eventually(lambda: len(line := in_line(product)) == 60 and line)
    assert psutil.Process(product.server.pid).num_threads() < threads + 20
    for caller in crowd:
        caller.close()
    eventually(lambda: all(row["expires_at"] < before[name]["expires_at"] for name, row in in_line(product).items()))

    with ThreadPoolExecutor() as pool:
        last = waiting("last")
        product.stop()
        assert (last.result().status_code, last.result().json()["position"]) == (202, 61)
    assert "Traceback" not in product.log.read_text()


@pytest.fixture
def on_postgres(tmp_path):
    with Postgres() as server, closing(Product(tmp_path, server.url)) as product:
        yield product


@pytest.mark.slow
@pytest.mark.one_database
def test_several_processes_on_postgresql_agree(on_postgres):
    """They have no Redis, so no wake-up crosses from one to another."""
    product, token = on_postgres, on_postgres.token("gate", source="ci")
    ports = [product.port, free_port(), free_port()]
    for port in ports:
        product.start(role="web", port=port)
    clients = [product.client(token, f"http://127.0.0.1:{port}") for port in ports]
    add_limit(product, "node", 2)
    add_limit(product, "source", 5)
    inside, seen, lock = [], [], threading.Lock()

    def work(number):
        chance = random.Random(number)
        node, allocation = f"n{chance.randrange(3)}", f"a{number}"
        while acquire(chance.choice(clients), allocation, 1, node=node).raise_for_status().status_code == 202:
            pass
        with lock:
            inside.append(node)
            seen.append((inside.count(node), len(inside)))
        acquire(chance.choice(clients), allocation, node=node).raise_for_status()
        with lock:
            inside.remove(node)
        release(chance.choice(clients), allocation)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(work, range(80)))
    assert max(on_node for on_node, _ in seen) <= 2
    assert max(in_all for _, in_all in seen) <= 5
    assert [row["ending"] for row in product.rows("gate/tickets")] == ["released"] * 80
    waits = product.rows("waits")
    assert waits
    assert all(wait["ended_at"] for wait in waits)

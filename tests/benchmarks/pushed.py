"""Pushed events: a full request beside `json.loads` of it, and a push to an old work beside one to a new work.

Run with `python -m tests.benchmarks.pushed`.
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.benchmarks.variety import EXIT_CODES, POOLS, Variety, node_name, pool_of, work
from tests.support.events import event, lines, seen
from tests.support.product import Product

FULL = 10_000
OLD, YOUNG, WARM = range(3 * FULL, 3 * FULL + 3)  # These number three works that no other request names.
variety = Variety()


def waiting(at, number):
    why = {"reason": variety.reason(), "detail": variety.sentence(), "pool": variety.skewed(POOLS)}
    return event("work.waiting", at, **work(number)._asdict(), **why)


def life(copy, number, at):
    common = work(number)._asdict() | {"allocation": f"{number}-{copy}", "node": node_name(variety.randrange(1000))}
    end = {"outcome": variety.choices(("succeeded", "cancelled", "failed"), (90, 5, 5))[0]}
    if end["outcome"] == "failed":
        end |= {"exit_code": variety.skewed(EXIT_CODES), "log": variety.log()}
    placed, started, ended = sorted(at + variety.uniform(0.1, 0.9) for _ in range(3))
    return [
        waiting(at, number),
        event("allocation.placed", placed, **common),
        event("allocation.started", started, **common),
        event("allocation.ended", ended, **common, **end),
    ]


def sighting(number):
    caps = {
        "max_active": variety.choice((None, 2, 8, 32)),
        "state": variety.skewed(("ready",) * 5 + ("draining", "down")),
    }
    return seen(variety.uniform(0, 3000), node_name(number), pool=pool_of(number), **caps)


def seconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def measure(client):
    def post(body):
        client.post("events/", content=body).raise_for_status()

    post(lines(*life(0, WARM, 0)))
    requests = {
        "one work": [event for number in range(FULL // 4) for event in life(number, OLD, number)],
        "2,500 works": [event for number in range(FULL // 4) for event in life(0, number, number)],
        "10,000 waiting works": [waiting(number / 4, FULL + number) for number in range(FULL)],
        "10,000 nodes": [sighting(1000 + number) for number in range(FULL)],
    }
    for label, events in requests.items():
        body = lines(*events)
        floor = seconds(lambda body: [json.loads(line) for line in body.splitlines()], body)
        took, again = seconds(post, body), seconds(post, body)
        print(f"{label}: {FULL / took:,.0f} events/s, {took / floor:.0f}x json.loads; repeated {again / floor:.0f}x")

    def next_push(number):
        return median(seconds(post, lines(*life(at, number, at))) for at in range(3000, 3020))

    young = next_push(YOUNG)
    print(f"A push to a work with {FULL:,} events: {next_push(OLD) / young:.1f}x one to a new work")
    print(f"A late one, which retells that work: {seconds(post, lines(waiting(0.05, OLD))) / young:.0f}x")


def main():
    with tempfile.TemporaryDirectory() as folder:
        product = Product(Path(folder))
        try:
            product.start()
            measure(product.client(product.token("ingest", source="ci")))
        finally:
            product.close()


if __name__ == "__main__":
    main()

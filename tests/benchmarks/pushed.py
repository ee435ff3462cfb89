"""Pushed events: a full request beside `json.loads` of it, and a push to an old work beside one to a new work.

Run with `python -m tests.benchmarks.pushed`.
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.events import ended, lines, placed, seen, started, waiting
from tests.support.product import Product

FULL = 10_000


def life(number, name, at):
    common = f"{name}-{number}", f"n{number % 50}", name
    return [waiting(at, name), placed(at + 0.1, *common), started(at + 0.2, *common), ended(at + 0.3, *common)]


def seconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def measure(client):
    def post(body):
        client.post("events/", content=body).raise_for_status()

    post(lines(*life(0, "warm", 0)))
    requests = {
        "one work": [event for number in range(FULL // 4) for event in life(number, "old", number)],
        "2,500 works": [event for number in range(FULL // 4) for event in life(0, f"w{number}", 0)],
        "10,000 waiting works": [waiting(0, f"q{number}") for number in range(FULL)],
        "10,000 nodes": [seen(0, f"m{number}") for number in range(FULL)],
    }
    for label, events in requests.items():
        body = lines(*events)
        floor = seconds(lambda body: [json.loads(line) for line in body.splitlines()], body)
        took, again = seconds(post, body), seconds(post, body)
        print(f"{label}: {FULL / took:,.0f} events/s, {took / floor:.0f}x json.loads; repeated {again / floor:.0f}x")

    def next_push(name):
        return median(seconds(post, lines(*life(at, name, at))) for at in range(3000, 3020))

    young = next_push("young")
    print(f"A push to a work with {FULL:,} events: {next_push('old') / young:.1f}x one to a new work")
    print(f"A late one, which retells that work: {seconds(post, lines(waiting(0.05, 'old'))) / young:.0f}x")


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

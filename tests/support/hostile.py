"""Stores text that would do harm if a page or a terminal took it for anything but text."""

from tests.support.events import event, lines

HOSTILE = "\"'><img id=pwn src=x onerror=alert(1)><a id=pwn href=//x>{{7*7}}</script>\x1b[2J"
SHOWN = "<img id=pwn src=x onerror=alert(1)>"


def populate(product):
    """Puts the hostile text in every field that takes a user's."""
    pushing = product.client(product.token("ingest", "gate", source="ci"))
    work = {"namespace": HOSTILE, "job": HOSTILE, "name": HOSTILE}
    copy = work | {"allocation": HOSTILE, "node": HOSTILE}
    events = [
        event("node.seen", 3500, node=HOSTILE, pool=HOSTILE, max_active=1),
        event("work.waiting", 3500, **work, pool=HOSTILE, detail=HOSTILE, count=3),
        event("allocation.placed", 3501, **copy),
        event("allocation.started", 3502, **copy),
        event("allocation.ended", 3503, **copy, outcome="failed", message=HOSTILE, log=f"\x1b[31m{HOSTILE}"),
        event("allocation.placed", 3504, **copy | {"allocation": f"{HOSTILE}2"}),
    ]
    pushing.post("events/", content=lines(*events)).raise_for_status()
    for number in range(3, 5):
        pushing.post("gate/acquire/?wait=0", json=copy | {"allocation": f"{HOSTILE}{number}"}).raise_for_status()
    rule = {"name": SHOWN, "kind": "wait_age", "threshold": 1, "hold_for": 0}
    product.api.post("alert-rules/", json=rule).raise_for_status()

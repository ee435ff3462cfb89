import threading

import pytest
from django.db import OperationalError

from dashboard.common.bursts import Bursts
from dashboard.ledger.transactions import FairLock
from tests.support.programs import eventually


def test_writers_go_in_order_of_arrival_and_urgent_ones_first():
    lock, order, threads = FairLock(), [], []

    def write(name, head_start):
        with lock.hold(head_start):
            order.append(name)

    with lock.hold():
        for name, head_start in (("push", 0), ("sweep", 0), ("gate", 1000)):
            threads.append(threading.Thread(target=write, args=(name, head_start)))
            threads[-1].start()
            eventually(lambda: len(lock.waiting) == len(threads), every=0.001)
    write("push again", 0)
    assert order == ["gate", "push", "sweep", "push again"]


def test_a_writer_that_gives_up_leaves_the_queue():
    lock = FairLock()
    with lock.hold(), pytest.raises(OperationalError, match="locked"), lock.hold(timeout=0.01):
        pass
    assert not lock.held
    assert not lock.waiting


def test_a_task_gives_way_until_the_last_burst_has_ended(monkeypatch):
    monkeypatch.setattr("dashboard.common.bursts.LONGEST_WAIT", 60)
    bursts = Bursts()
    task = threading.Thread(target=bursts.give_way)
    with bursts.writing():
        with bursts.writing():
            task.start()
        task.join(0.05)
        assert task.is_alive()
    task.join(30)
    assert not task.is_alive()

"""Lets periodic tasks give way while a follower in the same process stores a large change."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

LONGEST_WAIT = 1.5


class Bursts:
    """Threads share one core, so tasks that react to the first rows of a change would delay its last ones."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.running = 0

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self.changed:
            self.running += 1
        try:
            yield
        finally:
            with self.changed:
                self.running -= 1
                self.changed.notify_all()

    def give_way(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not self.running, LONGEST_WAIT)


bursts = Bursts()

"""Seeded data with the variety of a real fleet. Equal rows would share caches and groups, and so hide costs."""

import random

from dashboard import facts
from dashboard.facts import Reason, WorkKey

TEAMS = "payments search mobile data platform growth identity media maps billing ads ml".split()  # noqa: SIM905
SUBJECTS = "api web worker ledger indexer gateway cache mailer report ingest café 検索".split()  # noqa: SIM905
STEPS = "unit lint build package deploy integration e2e migrate scan publish".split()  # noqa: SIM905
POOLS = "linux linux-large arm gpu spot windows mac highmem edge batch canary secure".split()  # noqa: SIM905
NAMESPACES = ["default", *(f"{team}{stage}" for stage in ("", "-staging", "-eu") for team in TEAMS)]
UNPLACED = [reason for reason in Reason if reason not in (Reason.STARTING, Reason.LIMIT, Reason.NODE_UNREACHABLE)]
EXIT_CODES = (1, 2, 137, 143, 127, 139, 255)


class Variety(random.Random):
    """Makes the same data on every run. A name is a function of its number, and differs from every other number's."""

    def __init__(self, seed=1):
        super().__init__(seed)

    def skewed(self, choices):
        """Picks the early choices often and the late ones seldom."""
        return choices[int(len(choices) * self.random() ** 2.5)]

    def reason(self):
        return self.skewed(UNPLACED)

    def sentence(self):
        words = self.choices(SUBJECTS + STEPS + TEAMS, k=self.randint(2, 14))
        return f"{' '.join(words)} {self.randrange(10**6)}"

    def log(self):
        return "\n".join(self.sentence() for _ in range(min(int(self.lognormvariate(2.5, 1.2)) + 1, 1000)))

    def node(self, number, time):
        cores, pool = self.choice((4, 8, 16, 32, 64)), pool_of(number)
        attributes = {
            "node.unique.name": node_name(number),
            "attr.kernel.name": {"windows": "windows", "mac": "darwin"}.get(pool, "linux"),
            "attr.kernel.version": f"{self.randint(4, 6)}.{self.randrange(20)}.{self.randrange(100)}",
            "meta.rack": f"r{self.randrange(200)}",
            **{f"attr.a{n}": str(self.randrange(3**n)) for n in range(self.randint(15, 60))},
        }
        room = facts.Room(cores * self.randrange(2000, 3600, 100), cores * self.choice((1, 2, 4, 8)) * 1024, 10**5)
        shape = facts.Shape(f"dc{self.randint(1, 4)}", attributes, room=room)
        state = self.choices((facts.READY, "draining", "ineligible", "down"), (94, 2, 2, 2))[0]
        cap = self.choice((None, None, None, 2, 4, 8))
        return facts.Node(node_name(number), node_name(number), time, pool, state, shape, max_starting=cap)

    def need(self):
        rules = [
            facts.Rule("${attr.kernel.name}", "=", self.skewed(("linux", "windows", "darwin", "plan9"))),
            facts.Rule("${meta.rack}", "!=", f"r{self.randrange(200)}"),
            facts.Rule("${attr.kernel.version}", "version", f">= {self.randint(4, 6)}.{self.randrange(20)}"),
            facts.Rule("${meta.rack}", "regexp", f"^r{self.randint(1, 9)}"),
        ]
        room = facts.Room(self.randrange(100, 8000, 50), int(self.lognormvariate(9.5, 1.5)) + 64)
        return facts.Need(self.skewed(POOLS), rules=tuple(self.sample(rules, self.randint(0, 3))), room=room)


def pool_of(number):
    """The first pool has a third of the nodes and the last a thirtieth, however many there are."""
    return POOLS[int(len(POOLS) * (number * 0.6180339887 % 1) ** 2.5)]


def node_name(number):
    return f"{SUBJECTS[number % 7]}-{pool_of(number)}-node-{number}"


def job_name(number, label="job"):
    return f"{TEAMS[number % 11]}/{SUBJECTS[number % 12]}-{label}-{number}"


def work(number, label="job"):
    namespace = NAMESPACES[int(len(NAMESPACES) * (number * 0.7548776662 % 1) ** 2.5)]
    return WorkKey(namespace, job_name(number, label), STEPS[number % 7 + number % 4])

import random

from dashboard.facts import Verdict
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.dependencies import RANKS, Blocker, Condition, find_blockers


def random_graph(chance):
    conditions = [Condition(build=wire.Build(pk, "main", str(pk), "pending")) for pk in range(chance.randint(1, 8))]
    for condition in conditions:
        condition.parts = chance.choices(conditions, k=chance.randint(0, 3))
        condition.spare = chance.randrange(len(condition.parts) or 1)
        if chance.random() < 0.25:
            condition.blocker = Blocker(chance.choice([Verdict.UNKNOWN, Verdict.NEEDS_ACTION]), "", "")
    return conditions


def test_verdicts_agree_with_repeating_the_rule_until_nothing_changes():
    chance = random.Random(1)
    for _ in range(1000):
        conditions = random_graph(chance)
        ranks = dict.fromkeys(conditions, 0)
        for condition in conditions * 2 * len(conditions):
            needed = sorted(ranks[part] for part in condition.parts)[condition.spare :]
            ranks[condition] = min([RANKS[condition.own_verdict], *needed])
        found = {condition: RANKS[blocker.verdict] for condition, blocker in find_blockers(conditions).items()}
        assert found == {condition: rank for condition, rank in ranks.items() if rank < RANKS[Verdict.CLEARS]}

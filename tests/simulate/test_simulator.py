from math import inf

import pytest

from dashboard.simulate.model import Copy, Host, Requirement, SlotLimit
from dashboard.simulate.simulator import simulate
from tests.support import queues

SMALL, LARGE = Requirement((1,)), Requirement((2,))


@pytest.mark.parametrize(
    ("scheduler", "in_order", "priorities"),
    [(queues.like_nomad, False, (1, 2, 3)), (queues.first_come_first_served, True, (0,))],
)
def test_it_agrees_with_a_scheduler_that_shares_no_code_with_it(scheduler, in_order, priorities):
    hosts = [Host((16, 16))] * (1 if in_order else 3)
    sizes = [(1, 5), (3, 2), (8, 9), (12, 1)] if not in_order else [(1, 1), (3, 3), (12, 12)]
    options = {"load": 0.85, "jobs": 9, "typical": 300, "spread": 0.8, "sizes": sizes, "priorities": priorities}
    submitted = queues.submissions(1, 0.5, hosts, **options)
    expected = {stint.work: stint.began_at for stint in queues.schedule(hosts, submitted, scheduler, delay=0)}
    result = simulate(hosts, [Copy(s.requirement, s.time, s.runs_for) for s in submitted], in_order=in_order)
    assert sum(expected[number] > s.time for number, s in enumerate(submitted)) > 50
    assert result.placed_at == pytest.approx([expected[number] for number in range(len(submitted))])


def test_many_different_needs_are_served_by_priority_and_then_by_age():
    waiting = [Copy(Requirement((100 - n,), priority=n % 2), 1 + n, 10) for n in range(40)]
    placed = simulate([Host((100,))], [Copy(Requirement((100,)), 0, 50), *waiting]).placed_at[1:]
    assert sorted(range(40), key=placed.__getitem__) == [*range(1, 40, 2), *range(0, 40, 2)]


def test_room_freed_at_one_instant_goes_to_the_first_in_line():
    copies = [Copy(SMALL, 0, 10), Copy(SMALL, 0, 10), Copy(LARGE, 1, 5), Copy(SMALL, 2, 5)]
    assert simulate([Host((2,))], copies).placed_at == [0, 0, 10, 15]


def test_a_copy_uses_only_its_hosts_and_only_while_they_accept_work():
    hosts = [Host((1,), until=5), Host((1,), since=20), Host((1,))]
    choosy = Requirement((1,), hosts=frozenset({0, 1}))
    result = simulate(hosts, [Copy(choosy, 0, 10), Copy(choosy, 1, inf), Copy(choosy, 2, 1), Copy(LARGE, 3, 1)])
    assert (result.placed_at, result.hosts) == ([0, 20, inf, inf], [0, 1, None, None])


def test_running_work_keeps_its_host_even_if_it_does_not_fit():
    result = simulate([Host((1,)), Host((1,), until=-inf)], [Copy(LARGE, 0, 7, host=0), Copy(SMALL, 0, 1)])
    assert result.placed_at == [0, 7]


def test_a_starting_slot_frees_at_the_start_and_an_active_one_at_the_end():
    limits = [SlotLimit(1, until_started=True, per_host=True), SlotLimit(3)]
    gated = Requirement((1,), limits=(0, 1))
    result = simulate([Host((2,)), Host((2,))], [Copy(gated, 0, 100, starts_in=10)] * 4, limits)
    assert (result.placed_at, result.granted_at) == ([0] * 4, [0, 10, 0, 110])


@pytest.mark.parametrize(("by_priority", "expected"), [(False, [0, 0, 20, 30]), (True, [0, 0, 30, 20])])
def test_a_line_moves_only_when_it_is_under_its_limit(by_priority, expected):
    low, high = Requirement(limits=(0,)), Requirement(priority=1, limits=(0,))
    copies = [Copy(low, 0, 10, granted=True), Copy(low, 0, 20, granted=True), Copy(low, 1, 10), Copy(high, 2, 10)]
    assert simulate([], copies, [SlotLimit(1, by_priority=by_priority)]).granted_at == expected


def test_it_stops_when_the_first_copies_are_granted():
    assert simulate([Host((1,))], [Copy(SMALL, 0, 10)] * 3, first=2).placed_at == [0, 10, inf]

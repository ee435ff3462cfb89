"""Any order, batching and repetition of the same events leave the same ledger."""

import json
import time
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dashboard.follow import pushing
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, Tally, WaitRecord, WorkRecord
from dashboard.retention.models import FailureRecord
from dashboard.sources.pushed.parsing import parse
from tests.support.events import ended, placed, seen, started, waiting, work_ended

# Few values of each, so that ties and contradictions are the rule.
times, names, nodes = st.integers(0, 9), st.sampled_from("112"), st.sampled_from(["n1", "n2"])
pools, caps = st.sampled_from(["", "x", "y"]), st.sampled_from([None, 1, 2])
where = times, st.sampled_from("abc"), nodes, names


def having(base, **optional):
    return st.builds(dict.__or__, base, st.fixed_dictionaries({}, optional=optional))


events = st.one_of(
    having(
        st.builds(seen, times, nodes),
        pool=pools,
        state=st.sampled_from(["down", "down", "ready", "draining"]),
        max_starting=caps,
        max_active=caps,
        cpu=caps,
    ),
    having(
        st.builds(waiting, times, names),
        count=st.integers(0, 4),
        reason=st.sampled_from(["capacity", "paused"]),
        pool=pools,
        detail=st.sampled_from(["full", "busy"]),
        memory=caps,
        priority=caps,
    ),
    st.builds(placed, *where),
    st.builds(started, *where),
    having(
        st.builds(ended, *where, st.sampled_from(["failed", "failed", "succeeded", "cancelled"])),
        exit_code=st.integers(0, 2),
        message=st.sampled_from(["oom", "lost"]),
        log=st.sampled_from(["one", "two"]),
    ),
    st.builds(work_ended, times, names),
)
numbers = count()


def ledger_after(requests):
    source = Source.objects.create(name=f"s{next(numbers)}", kind="pushed")
    for request in requests:
        pushing.take(source, parse(json.dumps(request).encode(), time.time()))

    def rows(model, fields):
        return sorted(model.objects.filter(source=source).values_list(*fields.split()), key=repr)

    return {
        "waits": rows(
            WaitRecord,
            "work__name node__key pool reason summary evidence_json count lost since waiting_since last_attempt_at "
            "ended_at",
        ),
        "allocations": rows(
            AllocationRecord,
            "work__name node__key phase held wanted_at placed_at started_at ended_at outcome claim_json",
        ),
        "nodes": rows(NodeRecord, "key pool state max_starting max_active starting held running shape_json"),
        "works": rows(WorkRecord, "name ended_at waiting_since waited_until memory priority"),
        "failures": rows(FailureRecord, "name node pool cause exit_code failed_at events_json tails__text"),
        "tallies": rows(Tally, "pool reason waits copies"),
    }


@pytest.mark.django_db
@settings(max_examples=40)
@given(st.lists(events, min_size=6, max_size=20), st.randoms(use_true_random=True))
@pytest.mark.slow
def test_order_batching_and_repeats_make_no_difference(sent, random):
    expected = ledger_after([sent])

    in_time_order = sorted(sent, key=lambda event: event["time"])
    assert ledger_after([event] for event in in_time_order) == expected

    shuffled = sent + random.choices(sent, k=3)
    random.shuffle(shuffled)
    cuts = sorted(random.sample(range(len(shuffled)), len(shuffled) // 2))
    assert ledger_after(shuffled[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == expected

from dashboard.ingest import ingest
from dashboard.ledger.models import Tally, WaitRecord
from dashboard.ledger.overdue import mark_overdue
from tests.support.facts import T, allocation, key, queue


def verdicts_at(seconds):
    mark_overdue(T + seconds)
    waits = WaitRecord.objects.filter(ended_at=None).order_by("id")
    assert {tally.verdict for tally in Tally.objects.all()} == {wait.verdict for wait in waits}
    return [wait.verdict for wait in waits]


def test_a_start_that_is_never_reported_no_longer_clears(source):
    ingest(source.pk, [allocation("a", 0)])
    assert (verdicts_at(1700), verdicts_at(1900)) == (["clears"], ["unknown"])


def test_a_wait_is_judged_by_the_earlier_ones_and_stays_overdue_until_it_moves(source):
    ingest(source.pk, [queue(0, work=key("earlier")), queue(300, 0, work=key("earlier")), queue(1000, 3)])
    assert (verdicts_at(1800), verdicts_at(2000)) == (["clears"], ["unknown"])
    ingest(source.pk, [queue(2010, 4)])
    assert WaitRecord.objects.get(ended_at=None).verdict == "unknown"
    ingest(source.pk, [allocation("a", 2020, None, started=2020), queue(2020, 3)])
    assert verdicts_at(2100) == ["clears"]


def test_starts_that_follow_each_other_are_not_one_long_start(source):
    ingest(source.pk, [allocation("a", 0), allocation("b", 1500), allocation("a", 1600, None, placed=0, started=1600)])
    assert verdicts_at(2000) == ["clears"]

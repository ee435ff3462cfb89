from datetime import timedelta

from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dashboard.alerts.models import Alert, AlertRule, Silence
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from tests.support.alerts import evaluate, rule, webhook
from tests.support.facts import T, allocation, key, queue


def test_a_viewer_sees_names_as_text_and_neither_urls_nor_buttons(viewer, source):
    rule("wait_age", 1, webhook("https://hooks.example/key"))
    ingest(source.pk, [queue(0, work=key("<script>x"))])
    evaluate()
    page = viewer.get("/alerts/").text
    assert "&lt;script&gt;x" in page
    assert not any(text in page for text in ("<script>x", "hooks.example", "/silence/"))
    assert viewer.post(f"/alerts/{Alert.objects.first().pk}/silence/", {"for": "1 h"}).status_code == 403


def test_the_button_silences_only_its_own_group(operator, source):
    made = rule("wait_age", 1)
    ingest(source.pk, [queue(0), queue(0, reason="port", work=key("other"))])
    evaluate()
    operator.post(f"/alerts/{made.alerts.get(reason='port').pk}/silence/", {"for": "1 d"})
    evaluate()
    assert Alert.objects.get(silenced=True).reason == "port"
    assert Silence.objects.get().changed_by == "operator"


def test_it_does_not_say_that_nothing_fires_when_it_cannot_know(viewer, source):
    rule("wait_age", 1)
    AlertRule.objects.update(touched_at=timezone.now() - timedelta(hours=1))
    assert "Rules are not being checked" in viewer.get("/alerts/").text
    evaluate()
    assert "Nothing is firing" in viewer.get("/alerts/").text
    Source.objects.update(stale_after=1, last_heard_at=T)
    assert "Nothing is firing" not in viewer.get("/alerts/").text


def test_more_alerts_take_no_more_queries(operator, source):
    rule("node_starting", 0, webhook())
    counts = []
    for nodes in (1, 15):
        ingest(source.pk, [allocation(f"a{number}", 0, node=f"n{number}") for number in range(nodes)])
        evaluate()
        with CaptureQueriesContext(connection) as queries:
            operator.get("/alerts/")
        counts.append(len(queries))
    assert counts[0] == counts[1]

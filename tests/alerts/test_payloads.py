import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dashboard import facts
from dashboard.alerts.models import Delivery
from dashboard.alerts.payloads import ZERO_WIDTH_SPACE, inert
from dashboard.explain.reasons import usual
from dashboard.ingest import ingest
from tests.support.alerts import evaluate, rule, webhook
from tests.support.facts import T, key, queue
from tests.support.programs import ROOT

LIVE_MARKUP = re.compile(r"[<>`\n]|[@#~]\w|\][(\[]|://|\w\.\w|mailto:\w")
NAMES = ["<!channel>", "<@U1>", "@here", "<http://a.example|x>", "[x](http://a.example)", "www.a.example", "```\n~town"]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_mentions_nobody_and_links_nowhere_in_a_chat_message(source, hook, name):
    rule("wait_age", 1, webhook(format="slack"))
    words = usual(facts.Reason.CAPACITY, name, name)
    ingest(source.pk, [facts.Queue(key(name, name), T, (facts.Wait(words),))])
    evaluate()
    ingest(source.pk, [queue(1, 0, work=key(name, name))])
    evaluate()
    firing, resolved = (json.loads(row.body)["text"] for row in Delivery.objects.order_by("pk"))
    assert "Firing" in firing
    assert "Resolved" in resolved
    for text in (firing, resolved):
        rest, own_links = re.subn(r"<http://127.0.0.1:8000/work/\d+/\|[\w ]+>", "", text)
        assert own_links
        assert not any(map(LIVE_MARKUP.search, rest.splitlines()))


@given(st.text("ab1@#~<>&[]():/.`|!\n"))
def test_no_text_is_live_markup(text):
    assert not LIVE_MARKUP.search(inert(text))


def test_inert_text_reads_the_same():
    assert inert("web/build #1.2 @ 10:30").replace(ZERO_WIDTH_SPACE, "") == "web/build #1.2 @ 10:30"


def test_the_documented_payload_has_the_fields_that_are_sent(source, hook):
    rule("wait_age", 1, hook)
    ingest(source.pk, [queue(0)])
    evaluate()
    real = json.loads(Delivery.objects.get().body)
    shown = json.loads(re.search(r"```json\n(.*?)```", (ROOT / "docs/webhooks.md").read_text(), re.S)[1])
    assert list(shown) == list(real)
    assert list(shown["data"]) == list(real["data"])
    assert list(shown["data"]["examples"][0]) == list(real["data"]["examples"][0])

from dashboard.ledger import sources
from dashboard.limits.usage import advertised_in
from tests.support.following import following, rows, state_of
from tests.support.programs import eventually


def test_the_demo_has_something_for_every_page(transactional_db, api):
    source = sources.add_demo()
    with following():
        eventually(lambda: state_of(api, "demo")["state"] == "live", 120)
    reasons = {wait["reason"] for wait in rows(api, "waits", open="true")}
    assert {"too_large", "constraint", "port", "template", "no_nodes", "rollout"} <= reasons
    assert not reasons & {"scheduler", "unknown"}
    assert rows(api, "failures")
    [caps] = advertised_in(source)
    assert (caps.mode, len(caps.gauges)) == ("watch", 4)

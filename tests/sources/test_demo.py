from dashboard.ledger import sources
from dashboard.limits.loads import advertised_in, slotless_in
from tests.support.following import following, rows, state_of
from tests.support.programs import eventually


def test_the_demo_has_something_for_every_page(transactional_db, api):
    source = sources.add_demo()
    with following():
        eventually(lambda: state_of(api, "demo")["state"] == "live", 120)
    reasons = {wait["reason"] for wait in rows(api, "waits", open="true")}
    assert {"too_large", "constraint", "port", "template", "no_nodes", "rollout", "limit"} <= reasons
    assert not reasons & {"scheduler", "unknown"}
    assert rows(api, "failures")
    assert [caps.mode for caps in advertised_in(source, slotless_in([source.pk]))] == ["enforce", "enforce"]
    line = rows(api, "gate/tickets", node="deploy-1")
    assert [ticket["stage"] in ("starting", "active") for ticket in line].count(True) <= 1 < len(line)

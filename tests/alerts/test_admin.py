import re

from dashboard.alerts.models import AlertRule, Delivery, Silence, Webhook
from tests.support.alerts import rule

ADMIN = "/admin/alerts"


def secret_in(response):
    return re.search(r"whsec_[^<]+", response.text)[0]


def test_a_secret_is_shown_once_and_can_be_rotated(operator):
    form = {"name": "ops", "url": " https://hooks.example/T0/key ", "format": "slack", "enabled": "on"}
    ticked = rule("wait_age", 1)
    first = secret_in(operator.post(f"{ADMIN}/webhook/add/", form | {"rules": ticked.pk}))
    hook = ticked.webhooks.get()
    assert (hook.url, hook.secrets, hook.changed_by) == ("https://hooks.example/T0/key", [first], "operator")
    assert not re.search("T0/key|whsec_", str(Webhook.objects.values().get()))
    assert "whsec_" not in operator.get(f"{ADMIN}/webhook/{hook.pk}/change/").text
    second = secret_in(operator.post(f"{ADMIN}/webhook/{hook.pk}/rotate/"))
    operator.post(f"{ADMIN}/webhook/{hook.pk}/change/", form | {"url": "https://other.example/"})
    hook = Webhook.objects.get()
    assert (hook.origin, hook.secrets) == ("https://other.example", [second, first])


def test_a_private_address_is_refused_with_the_name_of_the_setting(operator):
    response = operator.post(f"{ADMIN}/webhook/add/", {"name": "x", "url": "http://10.0.0.1/", "format": "slack"})
    assert "add its network to WHYWAIT_WEBHOOK_ALLOW" in response.text
    assert not Webhook.objects.exists()


def test_a_test_shows_in_the_log_with_its_reply_and_can_be_resent(operator, hook):
    assert "A test from whywait" in operator.post(f"{ADMIN}/webhook/{hook.pk}/test/", follow=True).text
    Delivery.objects.update(state="failed", status=500, reply="<b>oops")
    pk = Delivery.objects.get().pk
    for path in (f"?webhook__id__exact={hook.pk}", f"{pk}/change/"):
        page = operator.get(f"{ADMIN}/delivery/{path}").text
        assert "HTTP 500" in page
        assert "&lt;b&gt;oops" in page
    operator.post(f"{ADMIN}/delivery/{pk}/resend/")
    assert Delivery.objects.get().state == "pending"
    operator.post(f"{ADMIN}/webhook/{hook.pk}/delete/", {"post": "yes"})
    assert not Webhook.objects.exists()


def test_rules_and_silences_are_made_in_the_admin(operator, hook):
    form = {"name": "r", "kind": "failures", "threshold": 3, "window": 60, "hold_for": 0, "webhooks": hook.pk}
    assert "can be filtered only by" in operator.post(f"{ADMIN}/rule/add/", form | {"reason": "port"}).text
    assert "More than 3 failures in 1 min" in operator.post(f"{ADMIN}/rule/add/", form, follow=True).text
    assert AlertRule.objects.get().webhooks.get() == hook
    assert operator.get(f"{ADMIN}/silence/add/").status_code == 200
    operator.post(f"{ADMIN}/silence/add/", {"expires_at_0": "2100-01-01", "expires_at_1": "00:00"}, follow=True)
    assert str(Silence.objects.get()) == "Every alert"


def test_a_viewer_cannot_use_the_buttons(viewer, hook):
    for action in ("test", "rotate"):
        assert viewer.post(f"{ADMIN}/webhook/{hook.pk}/{action}/").status_code == 403

from dashboard.alerts import outbox
from dashboard.alerts.models import Delivery, Webhook
from tests.support.alerts import webhook

FILE = "webhooks: [{name: ops, url: 'https://hooks.example/a', headers: {Authorization: 'Bearer ${KEY}'}}]"


def test_headers_are_secrets(apply, whywait):
    assert "This is a secret" in apply(FILE.replace("${KEY}", "hush"), ok=False)
    assert "one line" in apply(FILE, ok=False, KEY="a\nb")
    assert "headers: set (secret)" in apply(FILE, KEY="hush\n")
    exported = whywait("export").output
    assert "Authorization: ${WEBHOOK_OPS_HEADERS_AUTHORIZATION}" in exported
    assert "No changes." in apply(exported, "--prune")
    assert "Give this secret again" in apply(FILE.replace("hooks.", "other."), ok=False)
    bare = "webhooks: [{name: ops, url: 'https://hooks.example/a'}]"
    assert "No changes." in apply(bare)
    assert Webhook.objects.get().headers == {"Authorization": "Bearer hush"}
    assert "headers: removed (secret)" in apply(bare, "--prune")
    assert Webhook.objects.get().headers == {}


def test_a_webhook_at_a_forbidden_address_can_be_turned_off(apply):
    webhook("http://127.0.0.1:9/")
    apply("webhooks: [{name: ops, url: 'http://127.0.0.1:9/', enabled: false}]")
    assert not Webhook.objects.get().enabled


def test_a_corrected_url_retries_the_backlog_unless_it_is_a_dry_run(apply):
    outbox.post_test(webhook("https://typo.example/"))
    Delivery.objects.update(due_at=4e9)
    apply(FILE, "--dry-run", KEY="k")
    assert Delivery.objects.get().due_at == 4e9
    apply(FILE, KEY="k")
    assert Delivery.objects.get().due_at < 4e9

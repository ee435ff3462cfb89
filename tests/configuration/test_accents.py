"""An accented letter may be saved as one character, or as a letter and an accent."""

import json
import re
from unicodedata import normalize

from django.contrib.auth.models import User

from dashboard.access.models import Team
from dashboard.alerts.models import AlertRule, Webhook
from tests.configuration.test_apply import everything
from tests.support.alerts import webhook

FILE = """\
sources: [{name: bâti, kind: pushed}]
autoscaled-pools: [{source: bâti, pool: légère}]
teams: [{name: équipe, groups: [dév], members: [josé], grants: [{namespace: café}]}]
limits: [{source: bâti, kind: active, per: source, job: café, max: 4}]
retention: [{source: bâti, namespace: café, keep_failed_for: 86400}]
webhooks: [{name: écho, team: équipe, url: "https://hooks.example.com/a"}]
alert-rules: [{name: Très, kind: wait_age, threshold: 90, job: café, webhooks: [écho]}]
"""


def test_a_decomposed_file_reads_like_a_composed_one(apply):
    User.objects.create(username="josé")
    assert apply(normalize("NFD", FILE), "--dry-run") == apply(FILE, "--dry-run")
    apply(FILE, "--prune")
    stored = everything()
    assert apply(normalize("NFD", FILE), "--prune") == "No changes.\n"
    assert everything() == stored


def test_names_that_are_stored_decomposed_are_matched_and_keep_their_spelling(apply):
    text = FILE.replace("members: [josé], ", "")
    escaped = re.sub(r"\w*[éè]\w*", lambda name: json.dumps(normalize("NFD", name[0])), text)
    apply(escaped, "--prune")
    stored = everything()
    for form in ("NFC", "NFD"):
        assert apply(normalize(form, text), "--prune") == "No changes.\n"
    assert everything() == stored

    edited = text.replace("max: 4", "max: 5").replace("Très", "Another")
    assert "1 added, 1 changed, 1 removed" in apply(edited, "--prune")
    assert [limit["job"] for limit in everything()["Limit"]] == [normalize("NFD", "café")]
    assert AlertRule.objects.get().webhooks.get().name == normalize("NFD", "écho")


def test_stored_names_that_differ_only_in_form_stay_apart_through_an_export(apply, whywait):
    for form in ("NFD", "NFC"):
        name = normalize(form, "équipe")
        webhook(name=name, team=Team.objects.create(name=name))
    exported = whywait("export").stdout
    assert apply(exported, "--prune").endswith("No changes.\n")
    Team.objects.all().delete()
    apply(re.sub(r"\$\{\w+}", "https://hooks.example.com/a", exported))
    assert [hook.name == hook.team.name for hook in Webhook.objects.all()] == [True, True]
    assert Team.objects.count() == 2

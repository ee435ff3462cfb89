import re
import time

import pytest
import yaml
from django.apps import apps
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st
from rest_framework import serializers

from api.alerts import AlertRules, AlertRuleSerializer
from api.configuration import document
from api.configuration.sections import SECTIONS, ApiSection
from api.limits import Limits, LimitSerializer
from dashboard.access.models import Team
from dashboard.alerts.models import AlertRule, Webhook
from dashboard.ledger.models import Source
from dashboard.ledger.sources import adopt_environment
from dashboard.limits.models import Limit, Stage, Ticket
from dashboard.retention.models import FailureRecord, RetentionRule
from dashboard.sources.kinds import KINDS
from tests.limits.support import Caller

SIGNING = "whsec_" + "c2lnbmluZy1zZWNyZXQt" * 2
SECRETS = {"PROD_TOKEN": "s3cret-token", "HOOK": "https://hooks.example.com/s3cret-path", "SIGNING": SIGNING}
FILE = """\
sources:
  - name: prod
    kind: nomad
    address: http://127.0.0.1:1
    enabled: false
    token: ${PROD_TOKEN}
    ca_cert: |
      first line
      second line
  - name: builds
    kind: pushed
    stale_after: 600
limits:
  - source: builds
    kind: active
    per: node
    max: 4
  - {source: builds, kind: active, per: node, max: 2, mode: watch}
retention:
  - source: prod
    job: 007
    namespace: no
    keep_failed_for: 86400
webhooks:
  - name: équipe
    url: ${HOOK}
    secret: ${SIGNING}
alert-rules:
  - name: Slow
    kind: wait_age
    threshold: 90.5
    source: prod
    webhooks: [équipe]
"""


def everything():
    """Returns every row that a change of settings could write."""
    labels = ("ledger", "limits", "retention", "alerts", "admin", "access", "auth")
    models = [m for label in labels for m in apps.get_app_config(label).get_models(include_auto_created=True)]
    skipped = ("Token", "Permission")
    return {m.__name__: list(m.objects.order_by("pk").values()) for m in models if m.__name__ not in skipped}


def test_a_file_is_applied_once_and_its_export_makes_the_same_server(apply, whywait):
    output = apply(FILE, "--prune", **SECRETS)
    assert "7 added, 0 changed, 8 removed" in output
    prod = Source.objects.get(name="prod")
    assert prod.settings.options == {"token": "s3cret-token", "ca_cert": "first line\nsecond line"}
    assert not prod.enabled
    assert list(RetentionRule.objects.values_list("job", "namespace")) == [("007", "no")]
    [webhook] = AlertRule.objects.get().webhooks.all()
    assert (webhook.url, webhook.secrets) == (SECRETS["HOOK"], [SIGNING])

    stored, exported = everything(), whywait("export").stdout
    assert apply(FILE, "--prune", **SECRETS) == "No changes.\n"
    assert apply(exported, "--prune").endswith("No changes.\n")
    assert everything() == stored
    assert not re.search("s3cret|whsec", f"{output}{exported}{stored}")

    apply("{sources: [], webhooks: [], alert-rules: []}", "--prune")
    assert not Source.objects.exists()
    assert "Set SOURCE_PROD_TOKEN where you run" in apply(exported, ok=False)
    apply(exported, SOURCE_PROD_TOKEN="a", WEBHOOK_QUIPE_URL=SECRETS["HOOK"])
    assert whywait("export").stdout == exported


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        f"---\n# A comment\n{FILE}\n\n...\n".replace("max: 4", 'max:\t"4"  # four').replace("600", "'600'").encode(),
        FILE.replace("false", "No").replace("86400", "86400.0").replace("builds\n", "builds  \n").encode(),
        FILE.replace(" ", "\xa0").encode(),
        FILE.replace("- source: builds", "- &first\n    source: builds")
        .replace("source: builds, kind: active, per: node", "<<: *first")
        .encode(),
    ],
    ids=["windows", "powershell", "comments and quotes", "other spellings", "from a web page", "anchors"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(apply, saved):
    assert apply(saved, "--dry-run", **SECRETS) == apply(FILE, "--dry-run", **SECRETS)
    apply(FILE, **SECRETS)
    stored = everything()
    assert apply(saved, **SECRETS).endswith("No changes.\n")
    assert everything() == stored


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("max: 4", "max: 0", "line 17: limits.max: Give at least 1."),
        ("max: 4", "max: [4]", "line 17: limits.max: A valid integer"),
        ("    max: 4\n", "", "line 14: limits.max: This field is required."),
        ("max: 4", "max: 4\n    max: 5", "line 18: limits.max: It is already given on line 17."),
        ("per: node\n", "per: source\n    node: a\n", "line 17: limits.node: Only a limit per node"),
        ("job: 007", "jobs: 007", "line 21: retention.jobs: There is no such field."),
        ("job: 007", "job: *-nightly", "line 21: This is not valid YAML"),
        ("job: 007", "job: !!python/name:os.system", "line 21: retention.job: The tag"),
        ("job: 007", "job: \x1b", "line 21: YAML does not allow"),
        ("job: 007", "job: {group}", "line 21: retention.job: Not a valid string. Text that begins with { or [ needs"),
        ("    job: 007", "\tjob: 007", "Indent with spaces"),
        ("retention:", "retension:", "line 19: retension: There is no such section."),
        ("[équipe]", "[équipe, other]", "line 33: alert-rules.webhooks: webhooks has none named other."),
        ("[équipe]", "équipe", "line 33: alert-rules.webhooks: Expected a list"),
        ("name: builds", "name: prod", "line 10: sources.name: The source on line 2 has the same name."),
        ("kind: nomad", "kind: nomda", "line 3: sources.kind: Give nomad"),
        ("enabled: false", "enabled: flase", "line 5: sources.enabled: Must be a valid boolean."),
        ("http://127.0.0.1:1", "127.0.0.1:1", "line 4: sources.address: Give an http://"),
        ("${PROD_TOKEN}", "s3cret", "line 6: sources.token: This is a secret."),
        ("${PROD_TOKEN}", "{a: '${HOOK}'}", "line 6: sources.token: Not a valid string."),
        ("${HOOK}", "http://10.0.0.1/", "line 26: webhooks.url: 10.0.0.1 is not a public address."),
        ("${SIGNING}", "${PROD_TOKEN}", "line 27: webhooks.secret: Give whsec_"),
        ("90.5", ".nan", "line 31: alert-rules.threshold:"),
    ],
)
def test_a_mistake_names_its_line_and_field_and_nothing_is_changed(apply, old, new, complaint):
    stored = everything()
    output = apply(FILE.replace(old, new, 1), "--prune", ok=False, **SECRETS)
    assert complaint in output.splitlines()[0]
    assert "s3cret" not in output
    assert everything() == stored


def test_all_mistakes_are_listed_but_not_their_consequences(apply):
    output = apply(FILE.replace("kind: nomad", "kind: x").replace("max: 2", "max: x"), ok=False, **SECRETS)
    assert re.findall(r"line \d+", output) == ["line 3", "line 18"]


@given(
    st.text(st.sampled_from("a1 .:#-*&!~'\"\\\n\r\t\x1b\x85\xa0\u2028\ufeffé😀")) | st.sampled_from(["null", "<<", "="])
)
def test_any_text_reads_back_as_it_was_written(text):
    sections = {"retention": [{"job": text}], "limits": []}
    assert document.read(document.write(sections)).data == sections


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 40}]\n" for n in range(1, 9))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "at least one of the sections"),
        ("[" * 13 + "]" * 13, "nested only 12 deep"),
        ("- " * 400_000, "nested only 12 deep"),
        ("limits: &a [*a]", "cannot contain itself"),
        ("limits: &a {<<: *a}", "cannot contain itself"),
        (LAUGHS, "With its aliases written out"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 20}]", "With its aliases written out"),
        ("limits:\n" + "- {}\n" * 2001, "may have 2,000 entries"),
        ("#" * 900_001, "larger than 900 KB"),
        ("limits: []\n---\nsources: []", "line 2: This is not valid YAML"),
        ("limits: []\n# café".encode("latin-1"), "Line 2 is not UTF-8"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_file_that_is_too_much_or_no_configuration_is_refused(apply, text, complaint):
    assert complaint in apply(text, ok=False)


def test_a_dry_run_shows_the_difference_and_what_retention_would_delete(apply):
    apply(FILE, **SECRETS)
    prod = Source.objects.get(name="prod")
    for number, pinned in enumerate([False, False, True]):
        fields = {"job": "007", "namespace": "no", "allocation": number, "pinned": pinned}
        FailureRecord.objects.create(source=prod, failed_at=time.time() - 7200, **fields)
    edited, stored = FILE.replace("86400", "3600").replace("max: 4", "max: 8"), everything()
    output = apply(edited, "--dry-run", **SECRETS | {"PROD_TOKEN": "another"})
    assert everything() == stored
    for expected in ("max: 4 -> 8", "token: replaced (secret)", "deletes 2 failures", "0 to add, 3 to change"):
        assert expected in output
    assert "deletes 2 failures" in apply(edited)
    assert list(Limit.objects.values_list("max", "mode")) == [(8, "enforce"), (2, "watch")]


def test_only_prune_removes_and_only_in_the_sections_that_the_file_has(apply):
    apply(FILE, **SECRETS)
    only_watch = "limits:\n- {source: builds, kind: active, per: node, max: 2, mode: watch}"
    assert "--prune would remove 1 limit that the file lacks" in apply(only_watch)
    assert "0 added, 0 changed, 1 removed" in apply(only_watch, "--prune")
    assert (Limit.objects.get().mode, Source.objects.count()) == ("watch", 2)
    assert "line 3: limits.source: --prune would remove builds" in apply(
        f"sources: []\n{only_watch}", "--prune", ok=False
    )

    without_token = FILE.replace("    token: ${PROD_TOKEN}\n", "")
    apply(without_token)
    assert "token" in Source.objects.get(name="prod").settings.options
    assert "token: removed" in apply(without_token, "--prune")


def test_teams_name_their_sources_and_members(apply, whywait, source, django_user_model):
    for name in ("bob", "ann"):
        django_user_model.objects.create_user(name)
    text = """
    teams:
      - name: Shop
        groups: [shop, 2024]
        members: [bob, ann]
        grants:
          - {namespace: shop-*, source: ci, logs: yes}
          - namespace: "{group}"
    """
    apply(text)
    assert list(map(str, Team.objects.get().grants.all())) == ["shop-* in ci with logs", "{group}"]
    stored = everything()
    assert apply(text) == "No changes.\n"
    with CaptureQueriesContext(connection) as queries:
        assert apply(text.replace("yes", "true")) == "No changes.\n"
    assert [query for query in queries if query["sql"].startswith(("INSERT", "UPDATE", "DELETE"))] == []
    assert apply(whywait("export").stdout, "--prune") == "No changes.\n"
    for old, new, complaint in (
        ("source: ci", "sorce: ci", "line 6: teams.grants.sorce: There is no such field."),
        ("source: ci", "source: cd", "line 6: teams.grants.source: sources has none named cd."),
        ('namespace: "{group}"', "logs: no", "line 7: teams.grants.namespace: This field is required."),
        ("bob", "eve", "line 4: teams.members: There is nobody named eve."),
    ):
        assert complaint in apply(text.replace(old, new), ok=False)
    assert everything() == stored
    assert "members: - bob" in apply(text.replace("bob, ", ""))


def test_a_field_that_is_left_out_goes_back_to_its_default(apply):
    apply(FILE, **SECRETS)
    apply(re.sub(r".*(enabled|stale_after|webhooks: \[| source: prod\n    webhooks).*\n", "", FILE))
    assert list(Source.objects.values_list("enabled", "stale_after")) == [(True, None)] * 2
    assert not AlertRule.objects.get(name="Slow").webhooks.exists()


def test_sources_that_a_file_cannot_make_are_not_pruned(apply, whywait):
    adopt_environment({"NOMAD_ADDR": "http://127.0.0.1:1", "NOMAD_TOKEN": "s3cret"})
    Source.objects.create(name="saved", kind="nomad", frozen_at=1)
    exported = whywait("export").stdout
    assert yaml.safe_load(exported)["sources"] == [
        {"name": "nomad", "kind": "nomad", "enabled": True, "keep_logs": True}
    ]
    assert "1 changed" in apply(exported.replace("keep_logs: true", "keep_logs: false"))
    assert Source.objects.get(name="nomad").settings.options["token"] == "s3cret"
    assert apply("sources:", "--prune").count("is not pruned, because") == 2


def test_secrets_never_come_from_the_servers_environment_or_follow_a_new_address(apply, api, monkeypatch):
    monkeypatch.setenv("PROD_TOKEN", "the server's")
    reply = api.post("/api/v1/configuration/", {"text": FILE}, "application/json")
    assert "line 6: sources.token: Set PROD_TOKEN" in reply.json()["detail"]
    monkeypatch.delenv("PROD_TOKEN")

    apply(FILE, **SECRETS)
    moved = FILE.replace("127.0.0.1:1", "127.0.0.1:2")
    for text in (moved, moved.replace("    token: ${PROD_TOKEN}\n", "")):
        assert "sources.token: Give this secret again" in apply(text, ok=False)
    assert "1 changed" in apply(moved, PROD_TOKEN="s3cret-token")


def test_webhooks_that_share_a_name_are_told_apart(apply, whywait, api):
    for path in ("a", "b"):
        made = api.post("/api/v1/webhooks/", {"name": "ops", "url": f"https://example.com/{path}"}, "application/json")
    rule = AlertRule.objects.first()
    rule.webhooks.set([made.json()["id"]])
    exported = whywait("export").stdout
    assert "name: ops -> ops (2)" in apply(exported, "--prune")
    assert apply(exported, "--prune").endswith("No changes.\n")
    assert (rule.webhooks.get().url, Webhook.objects.count()) == ("https://example.com/b", 2)


def test_limits_are_told_apart_by_their_namespace_and_keep_their_order(apply, source):
    limits = "limits: [{source: ci, kind: active, per: job, max: 1, namespace: 'a*', job: j, order: %s}, %s]"
    apply(limits % ("fair", "{source: ci, kind: active, per: job, max: 1}"))
    first = Limit.objects.values_list("id", "namespace", "job", "order").get(order="fair")
    apply(limits % ("priority", ""), "--prune")
    assert Limit.objects.values_list("id", "namespace", "job", "order").get() == (first[0], "a*", "j", "priority")


def test_nobody_is_let_through_between_two_changes_of_limits(apply, api, source):
    apply("limits: [{source: ci, kind: active, per: node, max: 1}]")
    for number in range(4):
        Caller(api, source).ask(f"a{number}", node="n1")
    apply("limits: [{source: ci, kind: active, per: source, max: 2}]", "--prune")
    assert Ticket.objects.filter(stage=Stage.WAITING).count() == 2


def test_the_admins_history_says_which_token_applied_what(apply, operator):
    apply(FILE, **SECRETS)
    apply(FILE.replace("max: 4", "max: 8"))
    assert {entry.user.username for entry in LogEntry.objects.all()} == {"token test"}
    for path in ("/admin/admin/logentry/", f"/admin/limits/limit/{Limit.objects.first().pk}/history/"):
        page = operator.get(path).text
        assert "token test" in page
        assert "Changed with whywait apply: max: 4 -&gt; 8" in page
    assert "token test" not in operator.get("/admin/auth/user/").text


def test_a_field_that_the_api_gains_is_exported_and_applied(apply, whywait, source, monkeypatch):
    class WithSecret(AlertRuleSerializer):
        headers = serializers.DictField(child=serializers.CharField(), write_only=True, required=False)

        class Meta(AlertRuleSerializer.Meta):
            fields = [*AlertRuleSerializer.Meta.fields, "headers"]

    class Earlier(LimitSerializer):
        class Meta(LimitSerializer.Meta):
            fields = [name for name in LimitSerializer.Meta.fields if name != "start_timeout"]

    text = "limits: [{source: ci, kind: active, per: node, max: 1, start_timeout: 7}]"
    with monkeypatch.context() as earlier:
        earlier.setattr(Limits, "serializer_class", Earlier)
        assert "limits.start_timeout: There is no such field" in apply(text, ok=False)
    apply(text)
    assert "start_timeout: 7" in whywait("export").stdout

    headers = {}
    kept = property(lambda rule: headers.get(rule.name, {}), lambda rule, value: headers.update({rule.name: value}))
    monkeypatch.setattr(AlertRule, "headers", kept, raising=False)
    monkeypatch.setattr(AlertRules, "serializer_class", WithSecret)
    apply("alert-rules: [{name: A, kind: failures, threshold: 1, headers: {Key: 'Bearer ${KEY}'}}]", KEY="s3cret")
    assert headers == {"A": {"Key": "Bearer s3cret"}}
    exported = whywait("export").stdout
    assert "Key: ${ALERT_RULE_A_HEADERS_KEY}" in exported
    assert apply(exported, "--prune").endswith("No changes.\n")


def test_the_file_takes_every_field_that_the_api_or_a_kind_of_source_takes(apply, api):
    for section in (section for section in SECTIONS if issubclass(section, ApiSection)):
        writable = {name for name, field in section.resource.serializer_class().fields.items() if not field.read_only}
        assert writable <= set(re.findall(r"\w+", apply(f"{section.key}: [{{unknown: 1}}]", ok=False)))
    for kind in KINDS.values():
        output = apply(f"sources: [{{kind: {kind.name}, unknown: 1}}]", ok=False)
        assert {option.name for option in kind.options} <= set(re.findall(r"\w+", output))


def test_a_token_that_is_bound_to_a_source_can_neither_export_nor_apply(client_with, source):
    bound = client_with("admin", source=source)
    assert [bound.generic(method, "/api/v1/configuration/").status_code for method in ("GET", "POST")] == [403, 403]


def test_autoscaled_pools_are_applied_to_open_waits_and_exported(apply, whywait, api, source, client_with):
    event = {"type": "work.waiting", "time": time.time(), "job": "a", "name": "1", "pool": "gpu", "reason": "no_nodes"}
    client_with("ingest", source=source).post("/api/v1/events/", [event], "application/json")

    def verdict_after(pools, *flags):
        apply(f"autoscaled-pools: {pools}", *flags)
        return api.get("/api/v1/waits/").json()["results"][0]["verdict"]

    pools = "[{source: ci, pool: gpu, node_within: '300'}]"
    assert [verdict_after(pools, "--dry-run"), verdict_after(pools)] == ["needs_action", "clears"]
    exported = whywait("export").stdout
    assert yaml.safe_load(exported)["autoscaled-pools"] == [{"source": "ci", "pool": "gpu", "node_within": 300}]
    assert apply(exported, "--prune") == "No changes.\n"
    assert "node_within: 300 -> 600" in apply("autoscaled-pools: [{source: ci, pool: gpu}]")
    mistakes = apply(f"autoscaled-pools: {pools[:-1]}, {{source: ci, pool: gpu}}, {{source: x, pool: a}}]", ok=False)
    assert ("already exists" in mistakes, "sources has none named x" in mistakes) == (True, True)
    assert verdict_after("[]", "--prune") == "needs_action"

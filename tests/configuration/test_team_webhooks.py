import yaml

from dashboard.alerts.models import AlertRule

FILE = """
teams:
  - {{name: {team}, grants: [{{namespace: shop}}]}}
webhooks:
  - {{name: chat, url: "https://hooks.example/a", team: {team}}}
alert-rules:
  - {{name: Stuck, kind: wait_age, threshold: 60, group_by: [job, namespace], announce_every: 300, webhooks: [chat]}}
"""


def test_a_file_carries_groups_and_a_webhooks_team(apply, whywait):
    apply(FILE.format(team="Shop"), "--prune")
    exported = yaml.safe_load(whywait("export").output)
    [rule], [hook] = exported["alert-rules"], exported["webhooks"]
    assert (rule["group_by"], rule["announce_every"], hook["team"]) == (["namespace", "job"], 300, "Shop")
    assert "Stuck" not in apply(FILE.format(team="Shop"))
    apply(FILE.format(team="Store"), "--prune")
    assert AlertRule.objects.get().webhooks.get().team.name == "Store"

import pytest
import yaml

from dashboard.ledger.models import Source

pytestmark = pytest.mark.one_database
KUBECONFIG = """\
clusters: [{name: a, cluster: {server: "https://a.test"}}]
contexts: [{name: a, context: {cluster: a, user: u}}]
users: [{name: u, user: {token: SECRET}}]
"""
FILE = """
sources:
  - name: prod
    kind: kubernetes
    kubeconfig: ${PROD_KUBECONFIG}
    pool_label: example.com/team
"""


def test_a_kubeconfig_is_applied_as_a_secret_and_never_exported(apply, whywait):
    assert "SECRET" not in apply(FILE, PROD_KUBECONFIG=KUBECONFIG)
    stored = Source.objects.get(name="prod").settings
    assert (stored.address, stored.options["pool_label"]) == ("https://a.test", "example.com/team")
    exported = whywait("export").output
    assert yaml.safe_load(exported)["sources"][0]["kubeconfig"].startswith("${")
    assert "No changes." in apply(exported.encode())
    assert apply(FILE, PROD_KUBECONFIG=KUBECONFIG) == "No changes.\n"
    assert Source.objects.get(name="prod").settings == stored

    with_command = KUBECONFIG.replace("token: SECRET", "exec: {command: id}")
    assert "may not run a command" in apply(FILE, ok=False, PROD_KUBECONFIG=with_command)
    apply(FILE, PROD_KUBECONFIG=KUBECONFIG.replace("a.test", "b.test"))
    assert Source.objects.get(name="prod").address == "https://b.test"

"""A Kubernetes source in the admin and in the configuration file."""

import pytest

from dashboard.ledger.models import Source
from dashboard.ledger.sources import adopt_environment

pytestmark = pytest.mark.one_database
ADD = "/admin/ledger/source/add/?kind=kubernetes"
PASTED = """
current-context: a
clusters: [{name: a, cluster: {server: "https://a.test"}}, {name: b, cluster: {server: "https://b.test"}}]
contexts: [{name: a, context: {cluster: a, user: u}}, {name: b, context: {cluster: b, user: u}}]
users: [{name: u, user: {token: SECRET}}]
"""


def test_the_address_comes_from_a_kubeconfig_that_is_never_shown_again(operator):
    assert operator.post(ADD, {"name": "prod", "kubeconfig": PASTED, "enabled": "on"}).status_code == 302
    source = Source.objects.get()
    change = f"/admin/ledger/source/{source.pk}/change/"
    page = operator.get(change).text
    assert source.address == "https://a.test"
    assert source.address in page
    assert "SECRET" not in page + str(Source.objects.values().get())

    hidden = {name: field.value() for name, field in hidden_fields(operator.get(change))}
    edit = {"name": "prod", "context": "b", "pool_label": "example.com/team"}
    assert operator.post(change, hidden | edit).status_code == 302
    settings = Source.objects.get().settings
    assert settings.address == "https://b.test"
    assert settings.options == {"kubeconfig": PASTED.strip(), "context": "b", "pool_label": "example.com/team"}

    hidden = {name: field.value() for name, field in hidden_fields(operator.get(change))}
    assert operator.post(change, hidden | {"name": "prod", "forget_secrets": "on"}).status_code == 302
    assert Source.objects.get().settings.options == {}


def hidden_fields(reply):
    return [(field.name, field) for field in reply.context["adminform"].form.hidden_fields()]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "Give a kubeconfig."),
        ({"kubeconfig_file": "config", "in_cluster": "https://a.test"}, "Give a kubeconfig."),
        ({"kubeconfig": PASTED, "context": "c"}, "no context named c. It has a and b."),
        ({"kubeconfig": PASTED, "pool_label": "a=b"}, "The pool label must be"),
        ({"kubeconfig": PASTED.replace("token:", "tokenFile:")}, "may not name a file"),
        ({"kubeconfig": PASTED.replace("token: SECRET", "exec: {command: SECRET}")}, "may not run a command"),
        ({"kubeconfig": PASTED.replace("a.test", "a.test/" + "a" * 500)}, "at most 500 characters"),
    ],
    ids=range(7),
)
def test_the_form_names_a_mistake_and_saves_nothing(operator, fields, message):
    page = operator.post(ADD, {"name": "prod"} | fields).text
    assert message in page
    assert "SECRET" not in page
    assert not Source.objects.exists()


def test_variables_store_only_the_path_and_leave_the_form_nothing_to_change(operator, tmp_path):
    (tmp_path / "config").write_text(PASTED)
    assert adopt_environment({"WHYWAIT_KUBECONFIG": str(tmp_path / "config")}) == {"kubernetes"}
    source = Source.objects.get(name="kubernetes", kind="kubernetes", address="https://a.test")
    assert source.settings.options == {"kubeconfig_file": str(tmp_path / "config"), "context": "a"}
    assert 'name="kubeconfig"' not in operator.get(f"/admin/ledger/source/{source.pk}/change/").text

"""Kubeconfigs as people save them, and what one from a form may not do."""

import json
import sys
import time

import pytest
import time_machine
import yaml

from dashboard.sources.base import Refused, Settings, SourceError
from dashboard.sources.kubernetes import credentials, plugins
from dashboard.sources.kubernetes.credentials import KubeCredentials, sign_in
from dashboard.sources.kubernetes.kind import from_environment
from tests.support.kubernetes import timestamp

PLAIN = """\
apiVersion: v1
kind: Config
preferences: {}
current-context: 007
clusters:
- name: staging
  cluster:
    server: https://staging.test
- name: production
  cluster:
    server: https://production.test:6443/
    extensions: null
contexts:
- name: staging
  context: {cluster: staging, user: nobody}
- name: 007
  context: {cluster: production, user: no, namespace: builds}
users:
- name: nobody
  user: null
- name: no
  user:
    token: 0123
"""
MERGED = "shared: &shared {token: 0123}\n" + PLAIN.replace("    token: 0123", "    <<: *shared")
SAVED = {
    "plain": PLAIN.encode(),
    "windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "from a web page": PLAIN.replace("  ", "\xa0\xa0").encode(),
    "latin-1 comment": f"# Müller's\n{PLAIN}".encode("latin-1"),
    "document markers": f"---\n{PLAIN}---\n".encode(),
    "merge key": MERGED.encode(),
    "json with tabs": json.dumps(yaml.load(PLAIN.replace("null", "{}"), yaml.BaseLoader), indent="\t")
    .replace('"extensions": {}', '"extensions": null')
    .encode(),
}


def config(user=None, **cluster):
    clusters = [{"name": "c", "cluster": {"server": "https://cluster.test"} | cluster}]
    contexts = [{"name": "only", "context": {"cluster": "c", "user": "u"}}]
    return yaml.safe_dump({"clusters": clusters, "users": [{"name": "u", "user": user or {}}], "contexts": contexts})


def options_of(folder, content, **environment):
    (folder / "config").write_bytes(content if isinstance(content, bytes) else content.encode())
    return from_environment({"WHYWAIT_KUBECONFIG": str(folder / "config")} | environment).options


def authorization(setup):
    return dict(setup.options["headers"]).get("Authorization", b"").decode()


def plugin(folder, script, **more):
    (folder / "plugin").write_text(f"#!/bin/sh\ncd {folder}\n{script}\n")
    (folder / "plugin").chmod(0o755)
    return {"exec": {"command": "./plugin", "apiVersion": "client.authentication.k8s.io/v1beta1", "env": None} | more}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_kubeconfig_reads_the_same_however_it_was_saved(tmp_path, content):
    setup = sign_in(options_of(tmp_path, content))
    assert (setup.options["base_url"], authorization(setup)) == ("https://production.test:6443", "Bearer 0123")


def test_only_its_own_variable_makes_a_source(tmp_path):
    options = options_of(tmp_path, PLAIN, WHYWAIT_KUBE_CONTEXT="staging", WHYWAIT_KUBE_POOL_LABEL="example.com/team")
    assert (sign_in(options).options["base_url"], options["pool_label"]) == ("https://staging.test", "example.com/team")
    assert from_environment({"KUBECONFIG": str(tmp_path / "config"), "KUBERNETES_SERVICE_HOST": "127.0.0.1"}) is None
    with pytest.raises(SourceError, match="one label's key"):
        options_of(tmp_path, PLAIN, WHYWAIT_KUBE_POOL_LABEL="team=builds")
    with pytest.raises(SourceError, match=r"WHYWAIT_KUBECONFIG: .*absent cannot be read: No such file"):
        from_environment({"WHYWAIT_KUBECONFIG": str(tmp_path / "absent")})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lists no clusters"),
        ("a-pasted-SECRET", "lists no clusters"),
        (PLAIN.replace("    token: 0123", "\ttoken: SECRET"), "line 23. Indent with spaces"),
        (PLAIN.replace("0123", "[SECRET]"), r"users\[1\].user.token"),
        (PLAIN.replace("0123", '"SECRET\\nmore"'), "character that no token has"),
        (PLAIN.replace("0123", "REDACTED"), "--flatten"),
        (PLAIN.replace("current-context: 007", ""), "does not say which context to use. It has staging and 007"),
        (PLAIN.replace("user: no,", "user: gone,"), "no user named gone"),
        (config(server="ftp://SECRET@cluster.test"), "server must look like"),
        (config(**{"certificate-authority-data": "DATA+OMITTED"}), "certificate"),
        (config(**{"proxy-url": "ftp://SECRET@proxy.test"}), "proxy-url must begin"),
        (config({"auth-provider": {"name": "gcp"}}), "auth-provider"),
        (config({"client-key": "absent.key"}), "absent.key cannot be read"),
        pytest.param("[" * 50_000, "not valid YAML", id="deep"),
        pytest.param(b"#" * 5_000_000, "larger than 4 MiB", id="large"),
        pytest.param(
            "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "lists no clusters",
            id="merges",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(tmp_path, content, message):
    with pytest.raises(SourceError, match=message) as raised:
        sign_in(options_of(tmp_path, content))
    assert "SECRET" not in str(raised.value)


def test_a_kubeconfig_from_a_form_reads_no_file_and_runs_no_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "private").write_text("secret")
    pasted = [config({name: str(file)}) for name in ("tokenFile", "client-certificate", "client-key")]
    pasted += [config(**{"certificate-authority": "private"}), config(plugin(tmp_path, "touch ran"))]
    for content in pasted:
        with pytest.raises(Refused, match="from a form may not"):
            sign_in({"kubeconfig": content})
    assert not (tmp_path / "ran").exists()


def test_no_token_is_sent_in_the_clear():
    assert authorization(sign_in({"kubeconfig": config({"token": "t"}, server="http://cluster.test")})) == ""
    assert authorization(sign_in({"kubeconfig": config({"token": "t"}, server="http://127.0.0.1:1")})) == "Bearer t"


def test_the_in_cluster_token_is_read_again_every_minute(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    with pytest.raises(SourceError, match="only in a pod"):
        from_environment({"WHYWAIT_KUBECONFIG": "in-cluster"})
    settings = from_environment({"WHYWAIT_KUBECONFIG": "in-cluster", "KUBERNETES_SERVICE_HOST": "::1"})
    assert settings.address == "https://[::1]:443"
    (tmp_path / "ca.crt").touch()
    (tmp_path / "token").write_text("first\n")
    kept = KubeCredentials(settings)
    assert authorization(kept.current()) == "Bearer first"
    (tmp_path / "token").write_text("second")
    with time_machine.travel(time.time() + 61):
        assert authorization(kept.current()) == "Bearer second"


def test_a_source_does_not_go_on_in_another_cluster_when_the_context_is_switched(tmp_path):
    first = options_of(tmp_path, PLAIN)
    kept = KubeCredentials(Settings("https://production.test:6443", first))
    assert options_of(tmp_path, PLAIN.replace("current-context: 007", "current-context: staging")) == first
    assert authorization(kept.current()) == "Bearer 0123"
    kept.discard(kept.current())
    (tmp_path / "config").write_text(PLAIN.replace("production.test", "elsewhere.test"))
    with pytest.raises(Refused, match="another server"):
        kept.current()


def test_a_plugin_runs_again_only_when_its_token_is_about_to_expire(tmp_path):
    status = json.dumps({"status": {"token": "%s", "expirationTimestamp": timestamp(time.time() + 900)}})
    script = f'echo "$KUBERNETES_EXEC_INFO" >> runs\nprintf \'{status}\' "$1-$REGION-$(wc -l < runs)"'
    user = plugin(tmp_path, script, args=["a b"], env=[{"name": "REGION", "value": "eu"}], provideClusterInfo=True)
    kept = KubeCredentials(Settings("https://cluster.test", options_of(tmp_path, config(user))))
    for later, run in (0, 1), (800, 1), (880, 2):
        with time_machine.travel(time.time() + later):
            assert authorization(kept.current()) == f"Bearer a b-eu-{run}"
    assert json.loads((tmp_path / "runs").read_text().splitlines()[0]) == {
        "apiVersion": "client.authentication.k8s.io/v1beta1",
        "kind": "ExecCredential",
        "spec": {"interactive": False, "cluster": {"server": "https://cluster.test"}},
    }


@pytest.mark.parametrize(
    ("script", "more", "message"),
    [
        ("echo SECRET >&2; exit 7", {}, "exited with status 7"),
        ("echo SECRET", {}, "did not print an ExecCredential"),
        ("echo {}", {}, "neither a token nor"),
        ("", {"command": "./absent", "installHint": "Install\nit."}, "No such file or directory. Install it."),
        ("", {"interactiveMode": "Always"}, "needs a terminal"),
        (f"exec {sys.executable} -c 'import signal; signal.pause()'", {}, "did not finish"),
    ],
    ids=range(6),
)
def test_a_plugin_that_fails_is_named(tmp_path, monkeypatch, script, more, message):
    monkeypatch.setattr(plugins, "TIMEOUT", 0.1 if "pause" in script else 60)
    with pytest.raises(Refused, match=message) as raised:
        sign_in(options_of(tmp_path, config(plugin(tmp_path, script, **more))))
    assert "SECRET" not in str(raised.value)

"""The whole source against a real control plane, signed in with exactly the shipped role."""

import asyncio
import json
import select
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import yaml
from django.apps import apps

from dashboard.facts import LOG_TAIL_BYTES
from dashboard.sources.base import Settings, SourceError
from dashboard.sources.kubernetes import credentials, follow, logs
from dashboard.sources.kubernetes.kind import from_environment
from dashboard.sources.kubernetes.probe import probe
from dashboard.sources.kubernetes.state import LogRequest
from dashboard.sources.kubernetes.wire import RESOURCES
from tests.support.following import add_source, following, rows, state_of
from tests.support.kubernetes import SHARES_THE_LAB, container, deployment, job, manifest, node, pod
from tests.support.kubernetes_proxy import FaultyProxy
from tests.support.programs import ROOT, eventually, free_port

pytestmark = SHARES_THE_LAB
RBAC = "rbac.authorization.k8s.io"
[ROLE] = [each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()) if "rules" in each]
CONNECTED = "Connected. It sees 0 nodes and every namespace."


def verdict(settings):
    try:
        return asyncio.run(probe(settings))
    except SourceError as error:
        return f"{type(error).__name__}: {error}"


def pasted(lab, token=None):
    return Settings(lab.url, {"kubeconfig": lab.pasted_kubeconfig(token)})


def bind(lab, subject, role="whywait"):
    reference = {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}
    return lab.create(
        manifest(f"{RBAC}/v1", "ClusterRoleBinding", subject["name"], roleRef=reference, subjects=[subject])
    )


def account(lab, name, rules):
    """Returns the token of a new service account that has these rules."""
    lab.create(manifest("v1", "ServiceAccount", name))
    lab.create(manifest(f"{RBAC}/v1", "ClusterRole", name, rules=rules))
    bind(lab, {"kind": "ServiceAccount", "name": name, "namespace": "default"}, name)
    return lab.token_of("default", name)


@contextmanager
def serving(handler, tls=None):
    server = ThreadingHTTPServer(("127.0.0.1", free_port()), handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.05]).start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def node_with_logs(lab, by_pod):
    """Makes a node whose kubelet's address is a loopback server. It answers with a status and a body for each pod."""

    class Logs(BaseHTTPRequestHandler):
        def do_GET(self):
            code, body = next(answer for name, answer in by_pod.items() if f"/{name}" in self.path)
            self.send_response(code)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(body.replace("{previous}", str("previous=true" in self.path)).encode())

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(lab.certificate, lab.folder / "server.key")
    with serving(Logs, tls) as port:
        addresses = [{"type": "InternalIP", "address": "127.0.0.1"}]
        lab.set_status(lab.create(node("n")), addresses=addresses, daemonEndpoints={"kubeletEndpoint": {"Port": port}})
        yield


def test_the_role_grants_only_reading_and_the_test_names_each_permission_that_is_missing(kubernetes):
    granted = {(name, verb) for rule in ROLE["rules"] for name in rule["resources"] for verb in rule["verbs"]}
    for_checks = {(name, "list") for name in ("limitranges", "priorityclasses", "runtimeclasses")}
    watched = {(name, verb) for name in RESOURCES for verb in ("list", "watch")}
    assert granted == watched | for_checks | {("pods/log", "get")}
    assert verdict(pasted(kubernetes)) == CONNECTED

    rules = [rule | {"verbs": ["list"]} if "batch" in rule["apiGroups"] else rule for rule in ROLE["rules"]]
    rules = [rule | {"resources": [name]} for rule in rules for name in rule["resources"] if name != "nodes"]
    narrow = pasted(kubernetes, account(kubernetes, "narrow", rules))
    eventually(lambda: "the account may not list nodes; watch nodes or jobs.batch. deploy/" in verdict(narrow))

    no_logs = pasted(kubernetes, account(kubernetes, "no-logs", [r for r in ROLE["rules"] if "get" not in r["verbs"]]))
    eventually(lambda: "may not get pods/log, so failures will be kept without" in verdict(no_logs))
    assert verdict(Settings(no_logs.address, no_logs.options, keep_logs=False)) == CONNECTED
    tail = asyncio.run(logs.fetch_tail(no_logs, LogRequest("uid", "default", "any", "main", False)))
    assert "may not get pods/log" in tail.missing


def test_each_way_to_sign_in(kubernetes, tmp_path, monkeypatch):
    def with_file(user, **cluster):
        file = kubernetes.folder / f"{tmp_path.name}-{len(list(kubernetes.folder.iterdir()))}"
        file.write_text(kubernetes.kubeconfig_for(user, **{"certificate-authority": "server.crt"} | cluster))
        return verdict(from_environment({"WHYWAIT_KUBECONFIG": str(file)}))

    bind(kubernetes, {"kind": "User", "name": "client"})
    eventually(lambda: with_file({"client-certificate": "client.crt", "client-key": "client.key"}) == CONNECTED)
    certificate, key = ((kubernetes.folder / f"client.{part}").read_text() for part in ("crt", "key"))
    printed = json.dumps({"status": {"clientCertificateData": certificate, "clientKeyData": key}})
    assert with_file({"exec": {"command": "printf", "args": ["%s", printed]}}) == CONNECTED

    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    (tmp_path / "token").write_text(kubernetes.reader_token)
    (tmp_path / "ca.crt").symlink_to(kubernetes.certificate)
    service = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(kubernetes.port)}
    assert verdict(from_environment({"WHYWAIT_KUBECONFIG": "in-cluster"} | service)) == CONNECTED

    token = {"token": kubernetes.reader_token}
    assert with_file(token, **{"tls-server-name": "lab.test"}) == CONNECTED
    assert "mismatch" in with_file(token, **{"tls-server-name": "other.test"})
    assert "not trusted" in with_file(token, **{"certificate-authority": ""})
    assert with_file(token, **{"certificate-authority": "", "insecure-skip-tls-verify": True}) == CONNECTED
    assert "must have https://" in with_file(token, server=kubernetes.url.replace("https", "http"))
    assert "Refused: Kubernetes does not accept the token" in with_file({"token": "mistyped"})
    assert "Refused: Kubernetes wants a token" in with_file({})
    assert "may not list namespaces" in with_file({"token": kubernetes.token, "as": "nobody"})
    assert "cannot impersonate" in with_file(token | {"as": "admin"})

    tunnels = []

    class Tunnel(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            tunnels.append(self.path)
            with socket.create_connection(("127.0.0.1", kubernetes.port)) as server, suppress(OSError):
                self.send_response(200)
                self.end_headers()
                other = {server: self.connection, self.connection: server}
                while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with serving(Tunnel) as port:
        through = {"proxy-url": f"http://127.0.0.1:{port}"}
        assert with_file(token, **through) == CONNECTED
        assert (
            with_file(token, server="https://cluster.test", **through, **{"tls-server-name": "lab.test"}) == CONNECTED
        )
    assert set(tunnels) == {f"127.0.0.1:{kubernetes.port}", "cluster.test:443"}


def test_it_is_stale_while_the_api_server_is_down_and_refused_without_its_rights(kubernetes, transactional_db, api):
    def state():
        return state_of(api, "k")["state"]

    def waiting():
        return {wait["job"] for wait in rows(api, "waits", open="true")}

    token = account(kubernetes, "follower", ROLE["rules"])
    kubernetes.create(node("n"))
    before = kubernetes.create(pod("before", memory="9Gi"))
    add_source("k", kubernetes.url, "kubernetes", kubeconfig=kubernetes.pasted_kubeconfig(token))
    with following():
        eventually(lambda: state() == "live" and waiting() == {"before"})
        [wait] = rows(api, "waits")
        kubernetes.kill("kube-apiserver")
        try:
            eventually(lambda: "Cannot reach Kubernetes" in state_of(api, "k")["detail"])
            assert (state(), waiting()) == ("stale", {"before"})
        finally:
            kubernetes.start_api_server()
        kubernetes.create(pod("after", memory="9Gi"))
        eventually(lambda: state() == "live" and waiting() == {"before", "after"}, 90)
        assert wait["id"] in [row["id"] for row in rows(api, "waits", open="true")]
        kubernetes.delete(before)
        eventually(lambda: waiting() == {"after"})

        kubernetes.delete(manifest(f"{RBAC}/v1", "ClusterRoleBinding", "follower"))
        eventually(lambda: state() == "refused")
        assert "cannot list resource" in state_of(api, "k")["detail"]
        assert waiting() == {"after"}


def test_it_is_stale_while_one_resource_is_throttled_or_the_server_hangs(
    kubernetes, transactional_db, api, monkeypatch
):
    monkeypatch.setattr(follow, "MAX_LAG", 2)
    monkeypatch.setattr(follow, "HEARTBEAT_EVERY", 0.5)
    proxy = FaultyProxy(kubernetes)
    proxy.fault = lambda request: request.route.endswith("/pods") and request.answer(429)
    add_source("k", proxy.url, "kubernetes", kubeconfig=proxy.kubeconfig)
    try:
        with following():
            eventually(lambda: "too many requests, so whywait lacks its pods." in state_of(api, "k")["detail"])
            assert state_of(api, "k")["state"] == "stale"
            proxy.fault = lambda request: False
            eventually(lambda: state_of(api, "k")["state"] == "live")
            monkeypatch.setattr(follow, "HEARTBEAT_TIMEOUT", httpx.Timeout(0.5))
            proxy.fault = lambda request: request.hang()
            eventually(lambda: "timed out" in state_of(api, "k")["detail"])
            assert state_of(api, "k")["state"] == "stale"
    finally:
        proxy.close()


def test_a_log_is_fetched_from_its_end_or_its_absence_is_explained(kubernetes):
    answers = {
        "long": (200, "early\n" * 20_000 + "previous: {previous}\n"),
        "collected": (200, "unable to retrieve container logs for containerd://0a1b"),
        "pruned": (400, 'previous terminated container "main" in pod "pruned" not found'),
        "broken": (500, "internal error"),
    }

    def tail(name):
        return asyncio.run(logs.fetch_tail(pasted(kubernetes), LogRequest("uid", "default", name, "main", True)))

    with node_with_logs(kubernetes, answers):
        for name in answers:
            kubernetes.create(pod(name, nodeName="n"))
        text = tail("long").text
        assert (len(text), text.splitlines()[-1]) == (LOG_TAIL_BYTES, "previous: True")
        missing = [tail(name).missing for name in ("collected", "pruned", "broken")]
        assert missing == [logs.DELETED, logs.DELETED, logs.UNREACHABLE]
        assert "already been deleted" in tail("absent").missing


def test_a_failure_outlives_its_pod_and_no_environment_command_or_annotation_is_stored(
    kubernetes, transactional_db, api
):
    private = {"env": [{"name": "PRIVATE_1", "value": "PRIVATE-2"}], "command": ["PRIVATE-3"], "args": ["PRIVATE-4"]}
    add_source("k", kubernetes.url, "kubernetes", kubeconfig=kubernetes.pasted_kubeconfig())
    with node_with_logs(kubernetes, {"doomed": (200, "goodbye\n")}), following():
        kubernetes.patch(node("n"), metadata={"annotations": {"note": "PRIVATE-5"}})
        for thing in (
            doomed := job("doomed", containers=[container(**private)]),
            deployment("huge", containers=[container(memory="9Gi", **private)]),
            deployment("refused", containers=[container(**private)], serviceAccountName="absent"),
        ):
            for metadata in thing["metadata"], thing["spec"]["template"]["metadata"]:
                metadata["annotations"] = {"note": "PRIVATE-6"}
            kubernetes.create(thing)
        eventually(lambda: {"too_large", "rejected", "starting"} <= {wait["reason"] for wait in rows(api, "waits")})
        kubernetes.set_ended(kubernetes.bound("doomed")[0], 3)
        [failure] = eventually(lambda: rows(api, "failures"))
        eventually(lambda: "goodbye" in api.get(f"/api/v1/failures/{failure['id']}/").text)
        kubernetes.delete(doomed)
        eventually(lambda: not kubernetes.pods("doomed"))
        kubernetes.create(pod("later", memory="9Gi"))
        eventually(lambda: rows(api, "waits", job="later"))
    assert "goodbye" in api.get(f"/api/v1/failures/{failure['id']}/").text
    stored = [row for model in apps.get_models() for row in model._base_manager.values_list()]
    everything = str([bytes(value) if isinstance(value, memoryview) else value for row in stored for value in row])
    assert "huge" in everything
    assert "PRIVATE" not in everything

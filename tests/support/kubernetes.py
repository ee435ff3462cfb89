"""A real Kubernetes control plane on loopback: etcd, the API server, the scheduler and the workload controllers.

There is no kubelet. Tests create Node objects through the API, and write the status of bound pods themselves.
`python -m tests.support.kubernetes FOLDER` runs one until Ctrl-C, and a second run on that folder resumes its cluster.
"""

import base64
import json
import secrets
import signal
import ssl
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.go import go_environment
from tests.support.programs import ROOT, eventually, free_port, program

# The node lifecycle controller is left out, because it would mark nodes with no kubelet as not ready.
CONTROLLERS = (
    "deployment,replicaset,statefulset,daemonset,job,cronjob,resourcequota,serviceaccount,namespace,garbagecollector,"
    "persistentvolume-binder,pvc-protection,pv-protection,disruption,ttl-after-finished"
)
# A module that uses the `kubernetes` fixture sets `pytestmark` to this, so that one process starts one lab.
SHARES_THE_LAB = [pytest.mark.xdist_group("kubernetes"), pytest.mark.slow, pytest.mark.one_database]


def node(name, cpu="2", memory="2Gi", pods=110, labels=None, resources=None, ready=True, **spec):
    """A Node. `resources` are extended ones, and `spec` takes `taints` and `unschedulable`."""
    room = {"cpu": str(cpu), "memory": memory, "pods": str(pods)} | (resources or {})
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"} | (labels or {})
    conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": timestamp()}]
    status = {"capacity": room, "allocatable": room, "conditions": conditions}
    return manifest("v1", "Node", name, labels, spec=spec, status=status)


def container(name="main", cpu="100m", memory="64Mi", **more):
    return {"name": name, "image": "runner:1", "resources": {"requests": {"cpu": str(cpu), "memory": memory}}} | more


def pod_spec(cpu="100m", memory="64Mi", **spec):
    return {"containers": [container(cpu=cpu, memory=memory)]} | spec


def pod(name, labels=None, **spec):
    """A Pod with one container. `spec` takes `cpu`, `memory` and any field of a pod's spec."""
    return manifest("v1", "Pod", name, labels, spec=pod_spec(**spec))


def deployment(name, replicas=1, **spec):
    template = {"metadata": {"labels": {"app": name}}, "spec": pod_spec(**spec)}
    selector = {"matchLabels": {"app": name}}
    return manifest(
        "apps/v1", "Deployment", name, spec={"replicas": replicas, "selector": selector, "template": template}
    )


def job(name, copies=1, options=None, **spec):
    """A Job that is not retried. `options` are fields of the Job's spec, and `spec` those of its pods."""
    template = {"metadata": {"labels": {"app": name}}, "spec": pod_spec(**{"restartPolicy": "Never"} | spec)}
    plan = {"parallelism": copies, "completions": copies, "backoffLimit": 0, "template": template}
    return manifest("batch/v1", "Job", name, spec=plan | (options or {}))


def manifest(api_version, kind, name, labels=None, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": labels or {}}} | fields


def timestamp(seconds=None):
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def openssl(folder, command):
    subprocess.run([program("openssl"), *command.split()], cwd=folder, check=True, capture_output=True)


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.port, self.processes = Path(folder).resolve(), free_port(3), {}
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate, self.kubeconfig = self.folder / "server.crt", self.folder / "admin.kubeconfig"
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / "tokens.csv").exists():
            self.make_credentials()
        self.token = (self.folder / "tokens.csv").read_text().partition(",")[0]
        self.kubeconfig.write_text(self.kubeconfig_for({"token": self.token}))
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.token}"},
            verify=ssl.create_default_context(cafile=self.certificate),
            trust_env=False,
            timeout=60,
        )
        self.routes, self.created, self.namespaces = {}, [], 0
        try:
            self.start_etcd()
            self.start_api_server()
            quiet = [f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
            self.start("kube-scheduler", *quiet)
            self.start("kube-controller-manager", *quiet, f"--controllers={CONTROLLERS}")
            self.wait_for("/api/v1/namespaces/default/serviceaccounts/default")
            self.install_role()
        except BaseException:
            self.close()
            raise

    def make_credentials(self):
        openssl(self.folder, "genrsa -out accounts.key 2048")
        request = "req -x509 -newkey rsa:2048 -nodes -days 365"
        names = "subjectAltName=IP:127.0.0.1,DNS:lab.test"
        openssl(self.folder, f"{request} -subj /CN=lab -addext {names} -keyout server.key -out server.crt")
        # This certificate is its own authority, and signs in as the user `client`, who has no rights at first.
        openssl(self.folder, f"{request} -subj /CN=client -keyout client.key -out client.crt")
        (self.folder / "tokens.csv").write_text(f"{secrets.token_hex(16)},admin,admin,system:masters\n")

    def install_role(self):
        """Applies the shipped role. `reader_kubeconfig` signs in with it, and is what tests give to whywait."""
        for thing in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()):
            reply = self.http.post(self.collection(thing), json=thing)
            assert reply.status_code in (201, 409), reply.text
        self.reader_kubeconfig = self.folder / "whywait.kubeconfig"
        self.reader_token = self.token_of("whywait", "whywait")
        self.reader_kubeconfig.write_text(self.kubeconfig_for({"token": self.reader_token}))
        headers = {"Authorization": f"Bearer {self.reader_token}"}
        eventually(lambda: self.http.get("/api/v1/nodes", headers=headers).is_success)

    def token_of(self, namespace, account, **spec):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {"expirationSeconds": 86400} | spec})["status"]["token"]

    def pasted_kubeconfig(self, token=None):
        """A kubeconfig that names no file, as a form takes it."""
        authority = base64.b64encode(self.certificate.read_bytes()).decode()
        embedded = {"certificate-authority": "", "certificate-authority-data": authority}
        return self.kubeconfig_for({"token": token or self.reader_token}, **embedded)

    def kubeconfig_for(self, user, **cluster):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)} | cluster
        return yaml.safe_dump(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "lab", "cluster": {key: value for key, value in cluster.items() if value}}],
                "users": [{"name": "user", "user": user}],
                "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "user"}}],
                "current-context": "lab",
            }
        )

    def start(self, name, *flags):
        with (self.folder / f"{name}.log").open("a") as log:
            command, env = [program(name), *flags], go_environment()
            self.processes[name] = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)

    def start_etcd(self):
        clients, peers = (f"http://127.0.0.1:{self.port + offset}" for offset in (1, 2))
        self.start(
            "etcd",
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )

    def start_api_server(self, *flags):
        self.start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self.port + 1}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.77.0.0/24",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--client-ca-file=client.crt",
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=TaintNodesByCondition",
            f"--service-account-issuer={self.url}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--shutdown-watch-termination-grace-period=1s",
            *flags,
        )
        self.wait_for("/readyz")

    def wait_for(self, path):
        def answers():
            with suppress(httpx.HTTPError):
                return self.http.get(path, timeout=5).is_success

        eventually(answers, 240)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def close(self):
        for name in reversed(list(self.processes)):
            self.kill(name)
        self.http.close()

    def call(self, method, path, body=None, **params):
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        content = None if body is None else json.dumps(body)
        reply = self.http.request(method, path, content=content, params=params, headers=headers)
        assert reply.is_success, reply.text
        return reply.json()

    def get(self, path, **params):
        return self.call("GET", path, **params)

    def collection(self, thing, namespace="default"):
        """The path at which objects of this one's kind are listed and created."""
        version, kind = thing["apiVersion"], thing["kind"]
        root = "/api/v1" if version == "v1" else f"/apis/{version}"
        if (version, kind) not in self.routes:
            served = self.get(root)["resources"]
            self.routes |= {(version, route["kind"]): route for route in served if "/" not in route["name"]}
        route = self.routes[version, kind]
        inside = f"/namespaces/{thing['metadata'].get('namespace', namespace)}" if route["namespaced"] else ""
        return f"{root}{inside}/{route['name']}"

    def path(self, thing):
        return f"{self.collection(thing)}/{thing['metadata']['name']}"

    def create(self, thing, namespace="default"):
        """Creates an object, which `reset` deletes, and returns it as the API server stored it."""
        self.created.append(self.call("POST", self.collection(thing, namespace), thing))
        return self.created[-1]

    def read(self, thing):
        return self.get(self.path(thing))

    def patch(self, thing, **fields):
        return self.call("PATCH", self.path(thing), fields)

    def set_status(self, thing, **status):
        return self.call("PATCH", f"{self.path(thing)}/status", {"status": status})

    def delete(self, thing):
        """Deletes an object at once. With no kubelet to confirm, a bound pod would otherwise stay for ever."""
        reply = self.http.delete(self.path(thing), params={"gracePeriodSeconds": 0, "propagationPolicy": "Background"})
        assert reply.is_success or reply.status_code == 404, reply.text

    def namespace(self, labels=None):
        """Makes a namespace that can take pods, and returns its name."""
        self.namespaces += 1
        name = f"test-{self.namespaces}"
        self.call("POST", "/api/v1/namespaces", manifest("v1", "Namespace", name, labels))
        self.wait_for(f"/api/v1/namespaces/{name}/serviceaccounts/default")
        return name

    def pods(self, app=None, namespace=None):
        """Lists all pods, or those of one Deployment or Job that this module's functions describe."""
        path = f"/api/v1/namespaces/{namespace}/pods" if namespace else "/api/v1/pods"
        found = self.get(path, labelSelector=f"app={app}" if app else "")["items"]
        return [{"apiVersion": "v1", "kind": "Pod"} | item for item in found]

    def bound(self, app, count=1, namespace=None):
        """Waits until that many pods of a Deployment or Job have a node, and returns them."""

        def placed():
            found = [pod for pod in self.pods(app, namespace) if pod["spec"].get("nodeName")]
            return len(found) >= count and found

        return eventually(placed)

    def set_running(self, pod):
        """Writes the status that a kubelet gives a pod whose containers have all started."""
        self.set_containers(pod, "Running", {"running": {"startedAt": timestamp()}})

    def set_ended(self, pod, exit_code=0):
        ending = {"exitCode": exit_code, "reason": "Error" if exit_code else "Completed"}
        times = {"startedAt": timestamp(), "finishedAt": timestamp()}
        self.set_containers(pod, "Failed" if exit_code else "Succeeded", {"terminated": ending | times})

    def set_containers(self, pod, phase, state, **more):
        """Gives each of a pod's containers one state. `more` takes other fields of a container's status."""
        running = "running" in state
        common = {"imageID": "", "ready": running, "started": running, "restartCount": 0, "state": state} | more
        statuses = [{"name": each["name"], "image": each["image"]} | common for each in pod["spec"]["containers"]]
        truths = {"PodScheduled": True, "Initialized": True, "ContainersReady": running, "Ready": running}
        present = self.read(pod)["status"]
        known = {(each["type"], each["status"]): each for each in present.get("conditions", [])}
        conditions = [
            known.get((name, str(true))) or {"type": name, "status": str(true), "lastTransitionTime": timestamp()}
            for name, true in truths.items()
        ]
        began = present.get("startTime") or timestamp()
        self.set_status(pod, phase=phase, startTime=began, conditions=conditions, containerStatuses=statuses)

    def reset(self):
        """Deletes what `create` made, every pod and every event, so that the next test has an empty cluster."""
        while self.created:
            self.delete(self.created.pop())

        def no_pod_is_left():
            left = self.pods()
            for namespace in {pod["metadata"]["namespace"] for pod in left}:
                self.call("DELETE", f"/api/v1/namespaces/{namespace}/pods", gracePeriodSeconds=0)
            return not left

        eventually(no_pod_is_left)
        for namespace in {event["metadata"]["namespace"] for event in self.get("/api/v1/events")["items"]}:
            self.call("DELETE", f"/api/v1/namespaces/{namespace}/events")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    lab = ControlPlane(sys.argv[1])
    try:
        print(f"export KUBECONFIG={lab.kubeconfig} WHYWAIT_KUBECONFIG={lab.reader_kubeconfig}", flush=True)
        with suppress(KeyboardInterrupt):
            signal.pause()
    finally:
        lab.close()

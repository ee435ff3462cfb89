"""Runs a kubeconfig's `exec` plugin, which prints a token or a client certificate."""

import base64
import logging
import os
import subprocess
from datetime import datetime
from typing import Any

import msgspec

from dashboard.sources.base import Refused
from dashboard.sources.kubernetes.kubeconfig import ExecPlugin, KubeContext
from dashboard.wording import clipped, printable

log = logging.getLogger(__name__)
TIMEOUT = 30
EXTENSION = "client.authentication.k8s.io/exec"


class PluginCredentials(msgspec.Struct, frozen=True, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class ExecCredential(msgspec.Struct):
    status: PluginCredentials = PluginCredentials()


def run(plugin: ExecPlugin, context: KubeContext, authority: str) -> PluginCredentials:
    if context.folder is None:
        raise Refused(
            "A kubeconfig from a form may not run a command, as its exec plugin would. "
            "Give it a service account's token, or set WHYWAIT_KUBECONFIG on the server."
        )
    name = f"The kubeconfig's plugin {plugin.command}"
    if plugin.interactive_mode == "Always":
        raise Refused(f"{name} needs a terminal. Use a service account's token.")
    command = str(context.folder / plugin.command) if os.sep in plugin.command else plugin.command
    variables = os.environ | {variable.name: variable.value for variable in plugin.env}
    try:
        variables["KUBERNETES_EXEC_INFO"] = exec_info(plugin, context, authority)
        done = subprocess.run(
            [command, *plugin.args], env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise Refused(f"{name} did not finish in {TIMEOUT} seconds. It may be waiting for a person.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise Refused(f"{name} cannot be run: {cause}. {' '.join(plugin.install_hint.split())}".strip()) from None
    if done.returncode:
        # Every viewer sees a source's state, and a plugin's output is not meant for them.
        log.warning("%s failed: %s", name, printable(clipped(done.stderr.decode(errors="replace").strip(), 1000)))
        raise Refused(f"{name} exited with status {done.returncode}. whywait's log has its message.")
    try:
        found = msgspec.json.decode(done.stdout, type=ExecCredential).status
    except (msgspec.DecodeError, ValueError):
        raise Refused(f"{name} did not print an ExecCredential.") from None
    if not (found.token or found.client_certificate_data):
        raise Refused(f"{name} printed neither a token nor a client certificate.")
    return found


def exec_info(plugin: ExecPlugin, context: KubeContext, authority: str) -> str:
    cluster = context.cluster
    spec: dict[str, Any] = {"interactive": False}
    if plugin.provide_cluster_info:
        details = {
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": base64.b64encode(authority.encode()).decode(),
            "proxy-url": cluster.proxy_url,
            "config": next((each.get("extension") for each in cluster.extensions if each.get("name") == EXTENSION), ""),
        }
        spec["cluster"] = {key: value for key, value in details.items() if value}
    return msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}).decode()

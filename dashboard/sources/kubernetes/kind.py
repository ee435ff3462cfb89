"""Defines the Kubernetes kind of source: its options and its environment variables."""

import re
from collections.abc import Mapping
from functools import cache
from os.path import expanduser
from pathlib import Path

from dashboard.client.job_file import is_manifest
from dashboard.sources.base import Kind, Option, Settings, SourceError
from dashboard.sources.kubernetes.credentials import FILE, IN_CLUSTER, context_of, sign_in
from dashboard.sources.kubernetes.dialect import KUBERNETES_DIALECT
from dashboard.sources.kubernetes.follow import follow
from dashboard.sources.kubernetes.job_requests import read_job
from dashboard.sources.kubernetes.names import locate
from dashboard.sources.kubernetes.probe import probe
from dashboard.sources.kubernetes.submissions import submissions

OPTIONS = (
    Option(
        "kubeconfig",
        "Kubeconfig",
        "With its token or certificates inside, as from kubectl config view --minify --flatten. "
        "It may not name a file or a command.",
        "text",
        secret=True,
    ),
    Option("context", "Context", "Leave empty for the kubeconfig's current context."),
    Option("pool_label", "Pool label", "The node label that names pools. Leave empty for the providers' usual labels."),
)
VARIABLES = {"context": "WHYWAIT_KUBE_CONTEXT", "pool_label": "WHYWAIT_KUBE_POOL_LABEL"}
LABEL_KEY = re.compile(r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9][\w.-]{0,62}", re.ASCII)


def address_of(options: Mapping[str, str]) -> str:
    """Checks a form's options. Its kubeconfig has no folder, so signing in reads no file and runs no command."""
    check_pool_label(options)
    return str(sign_in(options).options["base_url"])


def check_pool_label(options: Mapping[str, str]) -> None:
    if "pool_label" in options and not LABEL_KEY.fullmatch(options["pool_label"]):
        raise SourceError("The pool label must be one label's key with no value, such as karpenter.sh/nodepool.")


def from_environment(environment: Mapping[str, str]) -> Settings | None:
    if not (given := environment.get("WHYWAIT_KUBECONFIG", "").strip()):
        return None
    options = {name: value for name, variable in VARIABLES.items() if (value := environment.get(variable, "").strip())}
    try:
        if given == "in-cluster":
            options[IN_CLUSTER] = in_cluster_server(environment)
        else:
            options[FILE] = str(Path(expanduser(given)).absolute())  # noqa: PTH111 (Path's raises for an unknown user.)
            options["context"] = options.get("context") or first_context(options[FILE])
        check_pool_label(options)
        return Settings(context_of(options).address, options)
    except SourceError as error:
        raise SourceError(f"WHYWAIT_KUBECONFIG: {error}") from None


@cache
def first_context(file: str) -> str:
    """The file is read again for new credentials, but `kubectl config use-context` must not move the source."""
    return context_of({FILE: file}).name


def in_cluster_server(environment: Mapping[str, str]) -> str:
    if not (host := environment.get("KUBERNETES_SERVICE_HOST")):
        raise SourceError("in-cluster works only in a pod, and KUBERNETES_SERVICE_HOST is not set.")
    return f"https://{f'[{host}]' if ':' in host else host}:{environment.get('KUBERNETES_SERVICE_PORT') or 443}"


KUBERNETES = Kind(
    "kubernetes",
    "Kubernetes",
    OPTIONS,
    follow=follow,
    probe=probe,
    from_environment=from_environment,
    locate=locate,
    submissions=submissions,
    address_of=address_of,
    uses_gate=False,
    read_job=read_job,
    recognises_job=is_manifest,
    dialect=KUBERNETES_DIALECT,
)

"""Reads the names that kubectl prints or takes, such as `job.batch/build`, `deploy/web` and `pod/build-x7k2p`."""

import re

from dashboard.sources.base import Locator
from dashboard.sources.kubernetes import wire

QUALIFIED = re.compile(r"([A-Za-z]+)(?:\.apps|\.batch)?/([a-z0-9.-]+)")
SHORT_NAMES = {
    "pod": "po",
    "job": "job",
    "cronjob": "cj",
    "deployment": "deploy",
    "statefulset": "sts",
    "daemonset": "ds",
    "replicaset": "rs",
}
KIND_OF_WORD = {word: kind for kind, short in SHORT_NAMES.items() for word in (kind, f"{kind}s", short)}
RESOURCE_OF_KIND = {each.kind.lower(): each for each in wire.RESOURCES.values()}


def split(text: str) -> tuple[str, str]:
    """Returns the kind in lower case, or "" if the text gives none, and the name."""
    found = QUALIFIED.fullmatch(text)
    return (kind, found[2]) if found and (kind := KIND_OF_WORD.get(found[1].lower())) else ("", text)


def locate(url: str) -> Locator | None:
    """Kubernetes has no pages of its own, but a search takes any text with a slash for a URL without its scheme."""
    kind, name = split(url.removeprefix("http://"))
    if kind == "pod":
        return Locator(alias=name)
    return Locator(job=name, name="job" if kind == "cronjob" else kind) if kind else None

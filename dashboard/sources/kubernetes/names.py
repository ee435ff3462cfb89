"""Reads the names that kubectl prints, such as `job.batch/build` and `pod/build-x7k2p`."""

import re

from dashboard.sources.base import Locator
from dashboard.sources.kubernetes import wire

QUALIFIED = re.compile(
    r"(pod|job|cronjob|deployment|statefulset|daemonset|replicaset)(?:\.apps|\.batch)?/([a-z0-9.-]+)"
)
RESOURCE_OF_KIND = {each.kind.lower(): each for each in wire.RESOURCES.values()}


def split(text: str) -> tuple[str, str]:
    """Returns the kind in lower case, or "" if the text gives none, and the name."""
    found = QUALIFIED.fullmatch(text)
    return (found[1], found[2]) if found else ("", text)


def locate(url: str) -> Locator | None:
    """Kubernetes has no pages of its own, but a search takes any text with a slash for a URL without its scheme."""
    kind, name = split(url.removeprefix("http://"))
    if kind == "pod":
        return Locator(alias=name)
    return Locator(job=name, name="job" if kind == "cronjob" else kind) if kind else None

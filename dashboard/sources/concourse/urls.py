"""Finds the work that a pasted Concourse URL points at, and links to a build's page."""

import json
import re
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from dashboard.client.concourse_names import job_name, pipeline_name
from dashboard.facts import WorkKey
from dashboard.sources.base import Locator
from dashboard.sources.concourse.api import path_of

OF_JOB = re.compile(r"/teams/([^/]+)/pipelines/([^/]+)/jobs/([^/]+)(?:/builds(?:/([^/]+))?)?/?$")
OF_PIPELINE = re.compile(r"/teams/([^/]+)/pipelines/([^/]+)(?:/(?:jobs|builds|config|resources(?:/.*)?))?/?$")
BY_ID = re.compile(r"/builds/([0-9]+)(?:/(?:events|plan|preparation|resources))?/?$")
FIELD = re.compile(r'"([^"]*)"|([^.]+)')
DEEPEST = 32


def locate(url: str) -> Locator | None:
    parts = urlsplit(url)
    try:
        if found := OF_JOB.search(parts.path):
            team, pipeline, job, build = (unquote(part or "") for part in found.groups())
            name = job_name(pipeline, instance_vars(parts.query), job)
            return Locator(team, name, "" if build == "latest" else build)
        if found := OF_PIPELINE.search(parts.path):
            team, pipeline = map(unquote, found.groups())
            return Locator(team, job_prefix=f"{pipeline_name(pipeline, instance_vars(parts.query))}/")
    except (ValueError, TypeError, RecursionError):
        return None
    return Locator(reference=found[1]) if (found := BY_ID.search(parts.path)) else None


def instance_vars(query: str) -> dict[str, Any]:
    """Reads instance variables from `vars={...}`, or from `vars.branch="main"` as the web pages write it."""
    variables: dict[str, Any] = {}
    for key, value in parse_qsl(query):
        if key == "vars":
            variables.update(json.loads(value))
        elif key.startswith("vars."):
            *parents, leaf = (quoted or plain for quoted, plain in FIELD.findall(key[5:])[:DEEPEST])
            node = variables
            for parent in parents:
                node[parent] = node = dict(node.get(parent, {}))
            node[leaf] = json.loads(value)
    return variables


def link(address: str, work: WorkKey, reference: str) -> str:
    """Returns a build's URL.

    An instance's variables cannot always be read back from its name, so it goes by id, as a one-off build does.
    """
    pipeline, *job = work.job.split("/")
    if len(job) == 1:
        return f"{address}/{path_of('teams', work.namespace, 'pipelines', pipeline, 'jobs', *job, 'builds', work.name)}"
    return f"{address}/{path_of('builds', reference)}" if reference else ""

"""Tests a connection to Kubernetes by making each kind of request that the follower needs."""

from contextlib import aclosing

from dashboard.sources.base import Refused, Settings
from dashboard.sources.kubernetes.api import ROLE, ErrorReply, Forbidden, KubeApi
from dashboard.sources.kubernetes.logs import log_path
from dashboard.sources.kubernetes.watching import page_of, path_of
from dashboard.sources.kubernetes.wire import RESOURCES
from dashboard.wording import counted, listed


async def probe(settings: Settings) -> str:
    missing: dict[str, list[str]] = {"list": [], "watch": [], "get": []}
    nodes = 0
    async with aclosing(KubeApi(settings, patient=False)) as api:
        for resource in RESOURCES.values():
            path, group = path_of(resource), resource.group_version.rpartition("/")[0]
            name, version = f"{resource.name}.{group}".rstrip("."), ""
            try:
                page = page_of(await api.get(path, limit=1), settings.address, path)
                version = page.metadata.resource_version
                if resource.name == "nodes":
                    nodes = len(page.items or ()) + page.metadata.remaining_item_count
            except Forbidden:
                missing["list"].append(name)
            try:
                async with api.stream(path, watch="true", resourceVersion=version, timeoutSeconds=1):
                    pass
            except Forbidden:
                missing["watch"].append(name)
        if settings.keep_logs and not await may_read_logs(api):
            missing["get"].append("pods/log")
    lacks = "; ".join(f"{verb} {listed(names, len(names), 'or')}" for verb, names in missing.items() if names)
    if missing["list"] or missing["watch"]:
        raise Refused(f"Connected, but across the cluster the account may not {lacks}. {ROLE}")
    found = f"Connected. It sees {counted(nodes, 'node')} and every namespace."
    if lacks:
        raise Refused(f"{found} But the account may not {lacks}, so failures will be kept without their logs.")
    return found


async def may_read_logs(api: KubeApi) -> bool:
    """Asks for the log of a pod that does not exist. The API server checks the permission first."""
    try:
        await api.get(log_path("whywait-probe", "whywait-probe"), limitBytes=1)
    except Forbidden:
        return False
    except ErrorReply as error:
        if error.code != 404:
            raise
    return True

"""Tests a connection to Nomad by making each kind of request that the follower needs."""

from dashboard.sources.base import Refused, Settings
from dashboard.sources.nomad import logs, wire
from dashboard.sources.nomad.api import NomadApi
from dashboard.sources.nomad.http import connect
from dashboard.wording import counted, listed


async def visible_namespaces(api: NomadApi) -> str:
    """Describes the namespaces that the token may read.

    Only a policy for the namespace "*" lets a token read a namespace that does not exist.
    """
    if await api.lacks_its_namespace():
        visible = listed(sorted(await api.namespaces()), 10) or "none"
        raise Refused(f"Nomad has no namespace {api.namespace}. Those that whywait may see: {visible}.")
    if api.namespace != "*":
        return f"the namespace {api.namespace}"
    try:
        await api.check_readable("whywait-probe")
    except Refused:
        return f"the {counted(len(await api.namespaces()), 'namespace')} that its token may read"
    return "every namespace"


async def probe(settings: Settings) -> str:
    async with connect(settings) as client:
        api = NomadApi(client, settings)
        await api.indexes()
        async with api.stream():
            nodes, _ = await api.list_all("nodes", wire.NomadObject)
        allocations, _, _ = await api.list_page("allocations", wire.NomadAllocation, per_page=1)
        seen = await visible_namespaces(api)
        found = f"Connected. It sees {counted(len(nodes), 'node')} and {seen}."
        if not settings.keep_logs:
            return found
        if not allocations:
            return f"{found} There is no allocation yet on which to try read-logs."
        tail = await logs.fetch_tail(client, allocations[0].ID, "whywait-probe", "stderr")
        if tail.missing == logs.REASONS["Permission denied"]:
            raise Refused(f"{found} But the ACL token lacks read-logs, so failures will be kept without their logs.")
        return found

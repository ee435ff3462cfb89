"""Fetches the ends of a failed allocation's logs, before Nomad's garbage collection deletes them."""

import asyncio
from urllib.parse import quote

import httpx
from msgspec.structs import replace

from dashboard.facts import LOG_TAIL_BYTES, LogTail
from dashboard.sources.nomad import failures, tasks, wire
from dashboard.sources.scrub import scrubbed

MAX_TASKS = 4
RETRY_AFTER = (1, 5, 20)
UNREACHABLE = "Its node could not be reached."
NEVER_STARTED = "The task never started, so it wrote no log."
REASONS = {
    "Permission denied": "The ACL token lacks read-logs.",
    "not started yet": NEVER_STARTED,
    "not found on client": "Its node had already deleted the log. `whywait inject --keep-logs` prevents that.",
    "Unknown allocation": "Nomad had already collected the allocation, and its log with it.",
    "No path to node": UNREACHABLE,
    "Unknown node": "Its node is gone.",
}


async def fetch_tails(client: httpx.AsyncClient, allocation: wire.NomadAllocation) -> list[LogTail]:
    names = failures.failed_tasks(allocation) or sorted(tasks.main_tasks(allocation))
    streams = [(task, stream) for task in names[:MAX_TASKS] for stream in ("stderr", "stdout")]
    tails = await asyncio.gather(*(fetch_tail(client, allocation.ID, task, stream) for task, stream in streams))
    # Once the allocation is collected, Nomad gives that as the reason even for a log that never existed.
    return [
        replace(tail, missing=NEVER_STARTED) if tail.missing and never_started(allocation, tail.task) else tail
        for tail in tails
    ]


def never_started(allocation: wire.NomadAllocation, task: str) -> bool:
    """The states of a lost allocation's tasks may be out of date, so only a failed one's count."""
    state = (allocation.TaskStates or {}).get(task)
    return allocation.ClientStatus == "failed" and state is not None and wire.seconds(state.StartedAt) is None


async def fetch_tail(client: httpx.AsyncClient, allocation: str, task: str, stream: str) -> LogTail:
    # Without an offset Nomad sends the whole log.
    params = {"task": task, "type": stream, "origin": "end", "offset": str(LOG_TAIL_BYTES), "plain": "true"}
    body = b""
    try:
        async with client.stream("GET", f"/v1/client/fs/logs/{quote(allocation, safe='')}", params=params) as reply:
            async for chunk in reply.aiter_bytes():
                body += chunk
                if len(body) > 4 * LOG_TAIL_BYTES:
                    break
    except (httpx.HTTPError, OSError):
        return LogTail(allocation, task, stream, missing=UNREACHABLE)
    text = body[-LOG_TAIL_BYTES:].decode(errors="replace")
    if reply.is_success:
        return LogTail(allocation, task, stream, text)
    known = (explanation for fragment, explanation in REASONS.items() if fragment in text)
    return LogTail(allocation, task, stream, missing=next(known, f"Nomad answered: {scrubbed(text)[:200]}"))

"""Fetches the end of a failed container's log, before its pod is deleted."""

import asyncio
from contextlib import aclosing
from urllib.parse import quote

from dashboard.facts import LOG_TAIL_BYTES, LogTail
from dashboard.sources.base import Settings, SourceError
from dashboard.sources.kubernetes.api import ErrorReply, Forbidden, KubeApi
from dashboard.sources.kubernetes.state import LogRequest

# The API server's limit in bytes keeps the start of what it is asked for, so the end is asked for in lines.
TAIL_LINES = 5000
LONGEST_FETCH = 30
STREAM = "stdout"  # Kubernetes merges a container's two streams.
UNREACHABLE = "Its node could not be reached."
DELETED = "Its node had already deleted the log."
NEVER_STARTED = "The container never started, so it wrote no log."
REASONS = {"previous terminated container": DELETED, "is terminated": DELETED, "is waiting to start": NEVER_STARTED}
# The kubelet has already answered 200 when it finds that the log is gone, so it says so in the log's place.
NO_LOG = ("unable to retrieve container logs for ", "failed to try resolving symlinks in path ")


def log_path(namespace: str, pod: str) -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(pod, safe='')}/log"


async def fetch_tail(settings: Settings, request: LogRequest) -> LogTail:
    text, missing = "", ""
    try:
        text = await read_tail(settings, request)
    except Forbidden:
        missing = "whywait's account may not get pods/log."
    except ErrorReply as error:
        missing = explain(error)
    except (SourceError, TimeoutError):
        missing = UNREACHABLE
    if text.startswith(NO_LOG) and "\n" not in text.strip():
        text, missing = "", DELETED
    return LogTail(request.allocation, request.container, STREAM, text, missing)


async def read_tail(settings: Settings, request: LogRequest) -> str:
    path, tail = log_path(request.namespace, request.pod), b""
    async with (
        asyncio.timeout(LONGEST_FETCH),
        aclosing(KubeApi(settings)) as api,
        api.stream(path, container=request.container, previous=request.previous, tailLines=TAIL_LINES) as reply,
    ):
        async for chunk in reply.aiter_bytes():
            tail = (tail + chunk)[-LOG_TAIL_BYTES:]
    return tail.decode(errors="replace")


def explain(error: ErrorReply) -> str:
    if error.code == 404:
        return "Its pod or its node had already been deleted, and the log with it."
    if error.code >= 500 or error.code == 429:
        return UNREACHABLE
    known = (reason for fragment, reason in REASONS.items() if fragment in error.message)
    return next(known, f"Kubernetes answered: {error.message or error.code}.")

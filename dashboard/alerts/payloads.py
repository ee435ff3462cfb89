"""Builds the body of a webhook message, in the standard format or in Slack's."""

import re
from html import escape
from typing import Any

from django.conf import settings

from dashboard.alerts.models import Alert, AlertExample
from dashboard.client.server import DEFAULT_URL
from dashboard.common.moments import rfc3339
from dashboard.wording import clipped, printable

FIRING, RESOLVED = "alert.firing", "alert.resolved"
# Each of these begins a mention, or joins the parts of a link, in Slack or in Mattermost.
CHAT_SYNTAX = re.compile(r"[@#~]|\](?=[(\[:])|[.:](?=\S)")
ZERO_WIDTH_SPACE = "\u200b"


def link(path: str) -> str:
    return (settings.PUBLIC_URL or DEFAULT_URL) + path


def stamp(time: float | None) -> str | None:
    return None if time is None else rfc3339(time)


def type_of(alert: Alert) -> str:
    return FIRING if alert.resolved_at is None else RESOLVED


def standard(alert: Alert, repeat: bool) -> dict[str, Any]:
    details = alert.details
    data = {
        "id": alert.pk,
        "state": alert.state,
        "rule": alert.rule_id,
        "rule_name": alert.rule_name,
        "kind": alert.kind,
        "threshold": alert.threshold,
        "value": details.value,
        "source": alert.source_name,
        "reason": alert.reason or None,
        "verdict": details.verdict,
        "pool": alert.pool or None,
        "node": alert.node or None,
        "namespace": alert.namespace or None,
        "job": alert.job or None,
        "title": details.title,
        "summary": details.summary,
        "advice": details.advice,
        "url": link(details.path),
        "count": details.count,
        "examples": [example_data(example) for example in details.examples],
        "since": stamp(alert.since),
        "fired_at": stamp(alert.fired_at),
        "resolved_at": stamp(alert.resolved_at),
        "resolution": alert.resolution or None,
        "repeat": repeat,
        "joined": details.joined,
        "test": alert.pk is None,
    }
    return {"type": type_of(alert), "timestamp": stamp(alert.resolved_at or alert.described_at), "data": data}


def example_data(example: AlertExample) -> dict[str, Any]:
    plain = ("namespace", "job", "name", "node", "summary", "advice", "count")
    return {name: getattr(example, name) for name in plain} | {"since": stamp(example.since), "url": link(example.path)}


def inert(text: str, most: int = 500) -> str:
    """Escapes text so that it reads the same in chat, but mentions nobody, links nowhere and opens no code block."""
    line = " ".join(printable(clipped(text, most)).split()).replace("`", "'")
    return escape(CHAT_SYNTAX.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", line), quote=False)


def slack(alert: Alert, repeat: bool) -> dict[str, Any]:
    """Builds a chat message from only `text` and `<url|label>` links, which Slack and Mattermost read alike."""
    details = alert.details
    heading = f"{inert(details.title, 200)} ({inert(alert.rule_name)}, {inert(alert.source_name)})"
    if alert.resolved_at is not None:
        lines = [f":white_check_mark: Resolved: {heading}", alert.ending]
    else:
        lines = [f":rotating_light: {'Still firing' if repeat else 'Firing'}: {heading}"]
        if details.joined:
            lines.append(f"{details.joined:,} new since the last message:")
        lines += filter(None, [inert(details.summary), inert(details.advice)])
        for example in details.examples:
            where = f" on {inert(example.node, 80)}" if example.node else ""
            name = f"{inert(example.job, 120)} {inert(example.name, 60)}"
            lines.append(f"• {name}{where} <{link(example.path)}|why>")
        if details.others:
            lines.append(f"and {details.others:,} more")
    lines.append(f"<{link(details.path)}|Open in whywait>")
    return {"text": "\n".join(lines), "unfurl_links": False, "unfurl_media": False}

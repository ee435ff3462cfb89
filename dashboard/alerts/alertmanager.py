"""Builds messages for Alertmanager's API.

A message is a list of entries, which Alertmanager knows by their labels. An alert on work has one for each namespace,
so that it can be routed. An entry without `endsAt` is firing, and gets the end of its lease only as it is sent.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import httpx
import msgspec

from dashboard.alerts import team_parts, team_webhooks
from dashboard.alerts.models import Alert, AlertDetails, AlertPart, Delivery, RuleKind, Webhook
from dashboard.alerts.payloads import link, stamp
from dashboard.wording import clipped, printable

Entry = dict[str, Any]
LEASE = 900  # Alertmanager resolves an entry that is not sent again within this many seconds.
KEEP_ALIVE_EVERY = 30
API_PATH = "/api/v2/alerts"
ABOUT_WORK = (RuleKind.WAIT_AGE, RuleKind.QUEUE_DEPTH, RuleKind.FAILURES)


class EntryList(NamedTuple):
    entries: list[Entry]
    covers: list[Any] | None  # This is for `Delivery.covers`.
    joined: bool  # Some entry was not in the previous message.
    left: bool  # Some entry of the previous message has ended.

    @property
    def body(self) -> str:
        return msgspec.json.encode(self.entries).decode()


def address(url: httpx.URL) -> httpx.URL:
    return url.copy_with(path=API_PATH) if url.path == "/" else url


def entries_in(body: str) -> list[Entry]:
    """Returns none for a message in another format, which a webhook may have had before."""
    return msgspec.json.decode(body, type=list[Entry]) if body.startswith("[") else []


def with_leases(body: str) -> str:
    ends = {"endsAt": stamp(time.time() + LEASE)}
    return msgspec.json.encode([ends | entry for entry in entries_in(body)]).decode()


def is_split(alert: Alert) -> bool:
    return alert.kind in ABOUT_WORK and not alert.namespace


def message(alert: Alert, webhook: Webhook, previous: Delivery | None, may_join: bool = True) -> EntryList:
    """Brings the previous message up to date. The alert is already worded for the webhook."""
    if alert.pk is None:
        test = entry_for(
            alert, {"alertname": alert.rule_name, "source": alert.source_name, "test": "true"}, alert.details
        )
        return EntryList([test | {"startsAt": stamp(alert.fired_at)}], [], joined=True, left=False)
    viewer = team_webhooks.viewers_of([webhook])[webhook.pk]
    # What a team may no longer hear is not repeated, even to resolve it. Its lease runs out.
    if previous and not team_webhooks.may_hear(viewer, previous.covers):
        previous = None
    sent = {key_of(entry): entry for entry in entries_in(previous.body if previous else "") if "endsAt" not in entry}
    parts = team_webhooks.own_parts(viewer, alert, alert.parts.all())
    labels = labels_of(alert)
    if sent:
        # The rule or the source may have been renamed since.
        labels = next(iter(sent.values()))["labels"]
    firing = {}
    for entry in current_entries(alert, parts, labels) if team_webhooks.concerns(viewer, alert, parts) else ():
        # A silence keeps back news. Leaving out what was already sent would tell Alertmanager that it has cleared.
        if earlier := sent.get(key_of(entry)):
            firing[key_of(entry)] = entry | {"startsAt": earlier["startsAt"]}
        elif may_join and "silenced" not in entry["annotations"]:
            firing[key_of(entry)] = entry | {"startsAt": stamp(alert.described_at if sent else alert.fired_at)}
    if alert.resolved_at is None:
        ended = [ending(entry, alert.described_at) for key, entry in sent.items() if key not in firing]
    else:
        said = {"resolution": alert.resolution, "ending": alert.ending}
        ended, firing = [ending(entry, alert.resolved_at, **said) for entry in (sent or firing).values()], {}
    covers = alert.covers
    if covers is not None and previous:
        names = {key_of(entry) for entry in ended}
        covers = [*covers, *(cover for cover in previous.covers or () if cover[1] in names)]
    return EntryList([*firing.values(), *ended], covers, bool(firing.keys() - sent.keys()), bool(ended))


def key_of(entry: Entry) -> str:
    """Tells an entry from the others of its alert."""
    return str(entry["labels"].get("namespace", ""))


def labels_of(alert: Alert) -> dict[str, str]:
    # Without this, two rules of one name, or two limits on one node, would resolve each other's entries.
    group = hashlib.sha256(f"{alert.rule_id}/{alert.key}".encode()).hexdigest()[:12]
    return {
        "alertname": alert.rule_name,
        "kind": alert.kind,
        "source": alert.source_name,
        "group": group,
    } | alert.labels


def current_entries(alert: Alert, parts: Sequence[AlertPart], labels: dict[str, str]) -> Iterator[Entry]:
    if not is_split(alert) or not parts:
        # A team's alert is silenced if all of its own parts are.
        quiet = alert.silenced or (alert.covers is not None and bool(parts) and all(part.silenced for part in parts))
        yield entry_for(alert, labels, alert.details, quiet)
        return
    for part in parts:
        # A part's text names nobody else's work, and Alertmanager may well pass it on to that team.
        details = team_parts.details_from(alert, [part], whose="")
        title = f"{details.title}, in namespace {clipped(part.namespace, 80)}"
        examples = tuple(example for example in alert.details.examples if example.namespace == part.namespace)
        details = msgspec.structs.replace(details, title=title, examples=examples or details.examples)
        yield entry_for(alert, labels | {"namespace": part.namespace}, details, alert.silenced or part.silenced)


def entry_for(alert: Alert, labels: dict[str, str], details: AlertDetails, silenced: bool = False) -> Entry:
    annotations = {
        "summary": details.title,
        "description": f"{details.summary} {details.advice}",
        "work": ", ".join(dict.fromkeys(f"{example.job} {example.name}" for example in details.examples)),
        "count": str(details.count),
        "verdict": details.verdict or "",
        "alert_id": str(alert.pk or ""),
        "silenced": "true" if silenced else "",
        "stale": "true" if alert.stale else "",
    }
    return {
        "labels": labels,
        "annotations": {name: " ".join(printable(text).split()) for name, text in annotations.items() if text.strip()},
        "generatorURL": link(details.path),
    }


def ending(entry: Entry, at: float, **annotations: str) -> Entry:
    # Alertmanager refuses an end before the start, which workers whose clocks differ could give.
    end = max(at, datetime.fromisoformat(entry["startsAt"]).timestamp())
    return entry | {"endsAt": stamp(end), "annotations": entry["annotations"] | annotations}

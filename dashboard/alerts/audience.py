"""Decides what each of a rule's webhooks is told about a firing alert, and queues that."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from enum import Enum, auto
from functools import cache, cached_property, partial
from typing import NamedTuple

import msgspec
from django.db.models import Q

from dashboard.alerts import outbox, team_webhooks, withholding
from dashboard.alerts.models import Alert, AlertDetails, AlertPart, AlertRule, Announcement, Resolution, Webhook
from dashboard.alerts.rule_scope import EXAMPLES, RuleMatch, RuleScope, WorkRows, led_by, matching, work_column
from dashboard.common.viewer import Viewer

SILENCED_SINCE = 0  # In `Alert.told`, this stands for a webhook that is owed a reminder when the silence ends.


class NoticeKind(Enum):
    TELL = auto()
    MUTE = auto()
    END = auto()  # The alert goes on, but no longer covers the work of the webhook's team.
    NOTE = auto()  # Nothing is sent, and the webhook's announcement is brought up to date.


class Notice(NamedTuple):
    step: NoticeKind
    webhook: Webhook
    heard: Alert | None = None  # This is the alert as the message words it.
    work: list[int] | None = None  # This is for `Announcement.work`.
    resolution: Resolution = Resolution.CLEARED


class Audience:
    """Holds a rule's webhooks for one evaluation. It reads what it needs for all of the rule's alerts at once."""

    def __init__(self, rule: AlertRule) -> None:
        self.rule = rule

    @cached_property
    def webhooks(self) -> list[Webhook]:
        return list(self.rule.webhooks.filter(Q(enabled=True) | Q(gone_at__isnull=False)))

    @cached_property
    def viewers(self) -> dict[int, Viewer]:
        return team_webhooks.viewers_of(self.webhooks)

    @cached_property
    def stored_parts(self) -> dict[int, list[AlertPart]]:
        parts = defaultdict(list)
        if any(webhook.team_id for webhook in self.webhooks):
            for part in AlertPart.objects.filter(alert__rule=self.rule, alert__resolved_at=None).defer("example_json"):
                parts[part.alert_id].append(part)
        return parts

    @cached_property
    def covers(self) -> dict[tuple[int, int], list[tuple[int | None, str | None]] | None]:
        rows = Announcement.objects.filter(alert__rule=self.rule, alert__resolved_at=None)
        return {(alert, webhook): covers for alert, webhook, covers in rows.values_list("alert", "webhook", "covers")}

    def awaits_news(self, alert: Alert, now: float) -> bool:
        """Says whether any webhook has something to hear, going by the alert's latest description."""
        return any(self.step_for(webhook, alert, self.stored_parts[alert.pk], now) for webhook in self.webhooks)

    def step_for(self, webhook: Webhook, alert: Alert, parts: Sequence[AlertPart], now: float) -> NoticeKind | None:
        """A webhook is told once, again when a silence ends or its team loses a grant, and at each reminder."""
        viewer, told_at, every = self.viewers[webhook.pk], alert.told.get(str(webhook.pk)), self.rule.repeat_every
        own = team_webhooks.own_parts(viewer, alert, parts) if viewer.restricted else []
        if not team_webhooks.concerns(viewer, alert, own):
            return None if told_at is None else NoticeKind.END
        if alert.silenced or (own and own[0].silenced):
            return NoticeKind.MUTE if told_at else None
        if told_at is None:
            return NoticeKind.TELL
        due = told_at == SILENCED_SINCE or (every is not None and now >= told_at + every)
        due = due or (viewer.restricted and not team_webhooks.may_hear(viewer, self.covers.get((alert.pk, webhook.pk))))
        return NoticeKind.TELL if due and is_up_to_date(alert, webhook) else None

    def mutes(self, alert: Alert, parts: Sequence[AlertPart], now: float) -> list[Notice]:
        return [
            Notice(NoticeKind.MUTE, hook)
            for hook in self.webhooks
            if self.step_for(hook, alert, parts, now) == NoticeKind.MUTE
        ]

    def notices(
        self,
        scope: RuleScope,
        alert: Alert,
        match: RuleMatch,
        parts: Sequence[AlertPart],
        ending: Callable[[Sequence[str]], Resolution],
        silences_changed: bool,
    ) -> Iterator[Notice]:
        """Yields what to do for each webhook, now that the alert has been described again."""
        rows = None if match.work is None else scope.unsilenced(match.work, **match.labels)
        members = cache(partial(members_of, rows))
        for webhook in self.webhooks:
            viewer, step = self.viewers[webhook.pk], self.step_for(webhook, alert, parts, scope.now)
            own, unheard = team_webhooks.own_parts(viewer, alert, parts), set[int]()
            if silences_changed and not step and is_overtaken(alert, webhook, own, match.work, rows):
                # The rest of the work still fires, so the queued message gives way to one about that.
                yield Notice(NoticeKind.MUTE, webhook)
                step, unheard = NoticeKind.TELL, last_announced(alert, webhook, rows)
            if step == NoticeKind.END:
                left = self.covers.get((alert.pk, webhook.pk))
                granted = left is not None and team_webhooks.may_hear(viewer, left)
                resolution = ending([name or "" for _, name in left or ()]) if granted else Resolution.RULE_REMOVED
                yield Notice(step, webhook, resolution=resolution)
            elif step == NoticeKind.MUTE:
                yield Notice(step, webhook)
            elif step == NoticeKind.TELL or (self.rule.announce_every and alert.told.get(str(webhook.pk))):
                own = [part for part in own if not part.silenced]
                if notice := self.news(scope, alert, webhook, own, rows, members, unheard, step == NoticeKind.TELL):
                    yield notice

    def news(
        self,
        scope: RuleScope,
        alert: Alert,
        webhook: Webhook,
        own: list[AlertPart],
        rows: WorkRows | None,
        members: Callable[[], dict[int, str]],
        unheard: set[int],
        due: bool,
    ) -> Notice | None:
        """Words a firing message if one is due, or if work has joined and the rule announces that."""
        viewer, every, work, joined = self.viewers[webhook.pk], self.rule.announce_every, None, []
        namespaces = {part.namespace for part in own}
        if every:
            work = [number for number, name in members().items() if not viewer.restricted or name in namespaces]
            stored = Announcement.objects.filter(alert=alert.pk, webhook=webhook).values_list("work", flat=True)
            known = stored.first() if alert.pk else None
            joined = [] if known is None else sorted(set(work) - (set(known) - unheard))
            if joined and not due:
                due = scope.now >= alert.told[str(webhook.pk)] + every and is_up_to_date(alert, webhook)
            if not due:
                # Work that has left is forgotten, so that it is news if it comes back.
                kept = sorted(set(work).difference(joined))
                return (
                    None if known is not None and kept == sorted(known) else Notice(NoticeKind.NOTE, webhook, work=kept)
                )
        heard = team_webhooks.worded_for(viewer, alert, own)
        if rows is not None and joined:
            new = rows.filter(Q((f"{work_column(rows.model)}__in", joined[:EXAMPLES])))
            reader = None if viewer.restricted or alert.namespace else scope.reader
            heard.details = msgspec.structs.replace(led_by(heard.details, new, reader), joined=len(joined))
        elif rows is not None and viewer.restricted and not alert.namespace:
            heard.details = led_by(heard.details, rows.filter(namespace__in=namespaces), None)
        return Notice(NoticeKind.TELL, webhook, heard, work)


def members_of(rows: WorkRows | None) -> dict[int, str]:
    """Returns the number and the namespace of each work among the rows."""
    return {} if rows is None else dict(rows.order_by().values_list(work_column(rows.model), "namespace"))


def is_overtaken(
    alert: Alert, webhook: Webhook, own: Sequence[AlertPart], rows: WorkRows | None, unsilenced: WorkRows | None
) -> bool:
    """Says whether the webhook has a message queued, and some of the work that it hears of is silenced."""
    if rows is None or unsilenced is None or not alert.told.get(str(webhook.pk)) or is_up_to_date(alert, webhook):
        return False
    heard = Q(namespace__in=[part.namespace for part in own]) if webhook.team_id else Q()
    return unsilenced.filter(heard).count() < rows.filter(heard).count()


def last_announced(alert: Alert, webhook: Webhook, rows: WorkRows | None) -> set[int]:
    """Returns the number of each work among the rows that the webhook's latest message named as having joined."""
    told = Announcement.objects.filter(alert=alert, webhook=webhook).exclude(details_json="").first()
    if rows is None or told is None or not (said := msgspec.json.decode(told.details_json, type=AlertDetails)).joined:
        return set()
    named = (matching(rows.model, {"namespace": one.namespace, "job": one.job}, exact=True) for one in said.examples)
    return set(members_of(rows.filter(Q(*named, _connector=Q.OR))))


def is_up_to_date(alert: Alert, webhook: Webhook) -> bool:
    return not outbox.pending().filter(alert=alert, webhook=webhook, keep_alive=False).exists()


def carry_out(alert: Alert, notices: Sequence[Notice]) -> None:
    """Queues or withholds the messages of a saved alert, and stores whom it has told."""
    before = dict(alert.told)
    for notice in notices:
        if notice.heard:
            tell_firing(alert, notice.webhook, notice.heard, notice.work)
        elif notice.step == NoticeKind.NOTE:
            first = {"work": notice.work, "since": alert.since}
            Announcement.objects.update_or_create({"work": notice.work}, first, alert=alert, webhook=notice.webhook)
        elif notice.step == NoticeKind.MUTE:
            mute(alert, notice.webhook.pk)
        else:
            ended = copy(alert)
            ended.resolved_at, ended.resolution = alert.described_at, notice.resolution.value
            tell_resolved(ended, [notice.webhook])
            del alert.told[str(notice.webhook.pk)]
    # A webhook that has been turned off or detached gets no notice, but may still have messages queued.
    for key in [key for key, told_at in alert.told.items() if alert.silenced and told_at]:
        mute(alert, int(key))
    if alert.told != before:
        alert.save(update_fields=["told"])


def tell_firing(alert: Alert, webhook: Webhook, heard: Alert, work: list[int] | None) -> None:
    repeat = str(webhook.pk) in alert.told
    heard.pk, alert.told[str(webhook.pk)] = alert.pk, alert.described_at
    outbox.post(heard, webhook, repeat=repeat)
    if heard.covers is not None or work is not None:
        said = {"details_json": heard.details_json, "since": heard.since, "covers": heard.covers, "work": work}
        Announcement.objects.update_or_create(said, alert=alert, webhook=webhook)
    elif repeat:
        Announcement.objects.filter(alert=alert, webhook=webhook).delete()


def mute(alert: Alert, webhook_id: int) -> None:
    """A webhook that has not heard of the alert is forgotten. It hears of it after the silence, if it still fires."""
    if withholding.withhold_firing(alert, webhook_id, withholding.SILENCED):
        alert.told[str(webhook_id)] = SILENCED_SINCE
    else:
        del alert.told[str(webhook_id)]
        Announcement.objects.filter(alert=alert, webhook=webhook_id).delete()


def tell_resolved(alert: Alert, webhooks: Sequence[Webhook]) -> None:
    viewers = team_webhooks.viewers_of(webhooks)
    announcements = Announcement.objects.filter(alert=alert.pk, webhook__in=webhooks)
    told = {row.webhook_id: row for row in announcements.defer("work")}
    for webhook in webhooks:
        heard = team_webhooks.as_last_told(viewers[webhook.pk], alert, told.get(webhook.pk))
        if heard.covers != [] or withholding.withhold_firing(alert, webhook.pk, withholding.NOT_GRANTED):
            outbox.post(heard, webhook)
    announcements.delete()

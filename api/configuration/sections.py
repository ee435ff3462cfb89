"""Defines the file's sections. Each takes its fields and their validation from the API or from the admin's form."""

import base64
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from django.core.exceptions import FieldDoesNotExist
from django.db.models import Field as Column
from rest_framework import serializers
from rest_framework.request import Request

from api.alerts import AlertRules
from api.common.authentication import viewer_of
from api.common.base import StrictSerializer, with_changes
from api.common.relations import RelatedById, SourceName
from api.common.viewsets import EditableResource
from api.limits import Limits
from api.retention import RetentionRules
from api.teams import Teams
from api.webhooks import Webhooks, WebhookSerializer
from dashboard.alerts import operator_actions as alert_actions
from dashboard.alerts.models import Webhook
from dashboard.common.paging import Cursor
from dashboard.ledger import autoscaling, deletion, source_settings
from dashboard.ledger.models import AutoscaledPool, Source
from dashboard.ledger.queries.sources import all_sources
from dashboard.limits import operator_actions as limit_actions
from dashboard.limits.models import Limit
from dashboard.sources.kinds import KINDS
from dashboard.wording import listed

Fields = dict[str, Any]
EVERY_ROW = Cursor(limit=1_000_000)


class FieldRule(NamedTuple):
    default: Any = serializers.empty
    secret: bool = False
    refers_to: str = ""  # The field holds the names of entries in the section that has this key.
    item_defaults: Fields = {}  # The field is a list of mappings, whose own fields have these defaults.


class Section:
    key: str
    noun: str
    named = True  # A name identifies an entry.
    also_matched_by: tuple[str, ...] = ()  # These fields tell apart the entries that have the same identity.
    destination = ""  # This field says where the entry's secrets are sent.
    generated = ""  # The server makes this secret itself if the file does not give it.
    literal_secret = ""  # This secret may also be written out, because some of its values are harmless.
    removed_with = ""

    def __init__(self, request: Request) -> None:
        self.request, self.viewer = request, viewer_of(request)

    def load(self) -> list[Any]:
        """Returns the stored objects, oldest first."""
        raise NotImplementedError

    def rules(self, instance: Any, given: Fields) -> Mapping[str, FieldRule]:
        """Returns the fields that an entry may have. `instance` is None for an entry that is not stored yet."""
        raise NotImplementedError

    def describe(self, instance: Any) -> Fields:
        """Returns a stored object's fields, with its secrets in the clear and with ids for `refers_to`."""
        raise NotImplementedError

    def save(self, instance: Any, given: Fields) -> Any:
        """Validates and stores all of an entry's fields, and returns the stored object."""
        raise NotImplementedError

    def remove(self, instance: Any) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Runs after every section has been written, in the same transaction."""

    def after_commit(self) -> None:
        """Does the slow work that follows from the changes, once the lock has been released."""

    def identity(self, fields: Fields) -> tuple[str, ...]:
        """Returns the values by which an entry is matched with a stored object."""
        return (str(fields.get("name") or "").strip(),)

    def label(self, instance: Any) -> str:
        return str(instance)

    def exported(self, instance: Any) -> bool:
        return True

    def reason_to_keep(self, instance: Any) -> str:
        """Says why `--prune` leaves this object alone, if it does."""
        return ""


class SourceSection(Section):
    key, noun, destination = "sources", "source", "address"
    removed_with = "with all its history, failures, limits and tokens"

    def load(self) -> list[Source]:
        return sorted((source for source in all_sources(self.viewer) if not source.deleting), key=lambda s: s.pk)

    def rules(self, instance: Source | None, given: Fields) -> Mapping[str, FieldRule]:
        kind = str(given.get("kind", instance.kind if instance else ""))
        if instance and kind != instance.kind:
            message = f"It must stay {instance.kind}. For another kind, add a source with another name."
            raise serializers.ValidationError({"kind": message})
        if not instance and kind not in KINDS:
            raise serializers.ValidationError({"kind": f"Give {listed(KINDS, len(KINDS), 'or')}."})
        source = instance or Source(kind=kind)
        secrets = {option.name for option in source.connector.options if option.secret}
        rules = {name: FieldRule(value, name in secrets) for name, value in source_settings.defaults(source).items()}
        if source.from_environment and "address" in given:
            raise serializers.ValidationError({"address": "The server's own variables define this source's address."})
        return {"name": FieldRule(), "kind": FieldRule(kind)} | rules

    def describe(self, instance: Source) -> Fields:
        return {"name": instance.name, "kind": instance.kind} | source_settings.values(instance)

    def save(self, instance: Source | None, given: Fields) -> Source:
        source = instance or Source(kind=given["kind"])
        # A Django form expects a browser's input. It would take "no" for a ticked box, and a list for its text.
        types: Any = serializers.Serializer(data=given)
        for name, default in source_settings.defaults(source).items():
            text = serializers.CharField(required=False, allow_blank=True, allow_null=True)
            types.fields[name] = serializers.BooleanField() if isinstance(default, bool) else text
        types.is_valid(raise_exception=True)
        return source_settings.save(source, types.validated_data)

    def remove(self, instance: Source) -> None:
        deletion.delete_source(instance.pk)

    def exported(self, instance: Source) -> bool:
        return instance.frozen_at is None

    def reason_to_keep(self, instance: Source) -> str:
        if instance.from_environment:
            return "the server's own variables define it"
        return "" if self.exported(instance) else "it was imported"


class AutoscaledPoolSerializer(StrictSerializer[AutoscaledPool]):
    source = SourceName()  # type: ignore[assignment]

    class Meta:
        model = AutoscaledPool
        fields = ["source", "pool", "node_within"]
        validators: list[Any] = []  # `save_pool` checks that the pool is not listed twice.


class AutoscaledPoolSection(Section):
    key, noun, named = "autoscaled-pools", "autoscaled pool", False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.changed_sources: set[Source] = set()

    def load(self) -> list[AutoscaledPool]:
        return autoscaling.all_pools(self.viewer)

    def rules(self, instance: AutoscaledPool | None, given: Fields) -> Mapping[str, FieldRule]:
        return {"source": FieldRule(), "pool": FieldRule(), "node_within": FieldRule(AutoscaledPool().node_within)}

    def describe(self, instance: AutoscaledPool) -> Fields:
        return {"source": instance.source.name, "pool": instance.pool, "node_within": instance.node_within}

    def save(self, instance: AutoscaledPool | None, given: Fields) -> AutoscaledPool:
        checked = AutoscaledPoolSerializer(instance, data=given, context={"request": self.request})
        checked.is_valid(raise_exception=True)
        pool = with_changes(instance or AutoscaledPool(), checked.validated_data)
        autoscaling.save_pool(pool)
        self.changed_sources.add(pool.source)
        return pool

    def remove(self, instance: AutoscaledPool) -> None:
        autoscaling.delete_pool(instance)
        self.changed_sources.add(instance.source)

    def after_commit(self) -> None:
        for source in self.changed_sources:
            with suppress(Source.DoesNotExist):
                autoscaling.apply_settings(source)

    def identity(self, fields: Fields) -> tuple[str, ...]:
        return tuple(str(fields.get(name) or "").strip() for name in ("source", "pool"))

    def label(self, instance: AutoscaledPool) -> str:
        return f"{instance}, in {instance.source}"


class ApiSection(Section):
    """Has the writable fields of one of the API's resources. A field that the API never shows is a secret."""

    resource: type[EditableResource]
    also_identified_by: tuple[str, ...] = ()

    @cached_property
    def view(self) -> EditableResource:
        return self.resource(request=self.request, format_kwarg=None)

    def serializer(self, *arguments: Any, **options: Any) -> Any:
        return self.view.get_serializer(*arguments, **options)

    @cached_property
    def reader(self) -> Any:
        return self.serializer()

    @cached_property
    def field_rules(self) -> dict[str, FieldRule]:
        return {name: self.rule_of(name, field) for name, field in self.reader.fields.items() if not field.read_only}

    def rule_of(self, name: str, field: Any) -> FieldRule:
        nested = getattr(field, "child", None)
        inner = nested.fields.items() if isinstance(nested, serializers.Serializer) else ()
        defaults = {key: self.default_of(child) for key, child in inner if not child.read_only}
        item_defaults = {key: value for key, value in defaults.items() if value is not serializers.empty}
        secret = field.write_only or name == self.literal_secret
        return FieldRule(self.default_of(field), secret, target_of(field), item_defaults)

    def default_of(self, field: Any) -> Any:
        if field.required:
            return serializers.empty
        if isinstance(field, serializers.ListField | serializers.ListSerializer | serializers.ManyRelatedField):
            return []
        with suppress(FieldDoesNotExist, AttributeError):
            if isinstance(column := field.parent.Meta.model._meta.get_field(field.source), Column):
                return column.get_default()
        if isinstance(field, serializers.DictField):
            return {}
        return None if field.allow_null else serializers.empty

    def load(self) -> list[Any]:
        rows = reversed(self.resource.list_query(self.viewer, {}, EVERY_ROW).rows)
        return [row for row in rows if not (getattr(row, "source", None) and row.source.deleting)]

    def rules(self, instance: Any, given: Fields) -> Mapping[str, FieldRule]:
        return self.field_rules

    def describe(self, instance: Any) -> Fields:
        shown = self.reader.to_representation(instance)
        return {
            name: getattr(instance, self.reader.fields[name].source) if rule.secret else shown[name]
            for name, rule in self.field_rules.items()
        }

    def save(self, instance: Any, given: Fields) -> Any:
        if unknown := unknown_fields(self.reader, given):
            raise serializers.ValidationError(unknown)
        checked = self.serializer(instance, data=given)
        checked.is_valid(raise_exception=True)
        return self.reloaded(self.store(instance, dict(checked.validated_data)))

    def reloaded(self, instance: Any) -> Any:
        return self.resource.get_query(self.viewer, instance.pk)

    def store(self, instance: Any, changes: Fields) -> Any:
        return self.view.store(instance, changes)

    def remove(self, instance: Any) -> None:
        self.view.remove(instance)

    def identity(self, fields: Fields) -> tuple[str, ...]:
        """Identifies an entry that has no name by what it applies to, which its fields of free text say."""
        if self.named:
            return super().identity(fields)
        filters = [name for name in self.field_rules if isinstance(self.reader.fields[name], serializers.CharField)]
        return tuple(str(fields.get(name) or "").strip() for name in (*filters, *self.also_identified_by))


def target_of(field: Any) -> str:
    """Returns the key of the section whose ids this field holds, if it holds any."""
    relation = getattr(field, "child_relation", field)
    query = relation.get_query if isinstance(relation, RelatedById) else None
    return next((s.key for s in SECTIONS if issubclass(s, ApiSection) and s.resource.get_query is query), "")


def no_such_field(names: Mapping[str, Any]) -> str:
    return f"There is no such field. Use {listed(names, len(names), 'or')}."


def unknown_fields(field: Any, value: Any) -> dict[Any, Any]:
    """Finds misspelt fields at any depth. A serializer may ignore them, and then a grant would cover every source."""
    found: dict[Any, Any] = {}
    if isinstance(field, serializers.Serializer) and isinstance(value, dict):
        known = {name: child for name, child in field.fields.items() if not child.read_only}
        found = {n: unknown_fields(known[n], v) if n in known else no_such_field(known) for n, v in value.items()}
    elif isinstance(field, serializers.ListSerializer | serializers.ListField) and isinstance(value, list):
        found = {index: unknown_fields(field.child, item) for index, item in enumerate(value)}
    return {key: complaint for key, complaint in found.items() if complaint}


class TeamSection(ApiSection):
    key, noun, resource = "teams", "team", Teams
    removed_with = "with its tokens and webhooks"

    def reloaded(self, instance: Any) -> Any:
        return instance  # A team is loaded again as it is saved, and the gate may be waiting for the lock.


class LimitSection(ApiSection):
    key, noun, resource, named = "limits", "limit", Limits, False
    also_identified_by, also_matched_by = ("kind", "per"), ("mode", "max")

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.changed_sources: set[int] = set()

    def store(self, instance: Limit | None, changes: Fields) -> Limit:
        limit = with_changes(instance or Limit(), changes)
        limit_actions.write_limit(limit, self.viewer.name)
        self.changed_sources.add(limit.source_id)
        return limit

    def remove(self, instance: Limit) -> None:
        limit_actions.erase_limit(instance, self.viewer.name)
        self.changed_sources.add(instance.source_id)

    def finish(self) -> None:
        """Lets waiters through only now. Between two of the changes, a source may have had no limit at all."""
        limit_actions.grant_under_new_limits(self.changed_sources)

    def label(self, instance: Limit) -> str:
        return f"{instance}, for {instance.source}"


class RetentionSection(ApiSection):
    key, noun, resource, named = "retention", "retention rule", RetentionRules, False
    also_matched_by = ("keep_failed_for",)


class WebhookWithGivenSecretSerializer(WebhookSerializer):
    secret = serializers.RegexField(
        r"\Awhsec_[A-Za-z0-9+/]{32,86}={0,2}\Z",
        source="current_secret",
        write_only=True,
        required=False,
        error_messages={"invalid": "Give whsec_ and then 24 to 64 random bytes in base64."},
    )

    class Meta(WebhookSerializer.Meta):
        fields = [*WebhookSerializer.Meta.fields, "secret"]

    def validate_secret(self, secret: str) -> str:
        try:
            base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        except ValueError:
            self.fields["secret"].fail("invalid")
        return secret


class WebhookSection(ApiSection):
    key, noun, resource = "webhooks", "webhook", Webhooks
    destination = literal_secret = "url"
    generated = "secret"

    def serializer(self, *arguments: Any, **options: Any) -> Any:
        return WebhookWithGivenSecretSerializer(*arguments, context={"request": self.request}, **options)

    def store(self, instance: Webhook | None, changes: Fields) -> Webhook:
        secret = changes.pop("current_secret", "")
        webhook = with_changes(instance or Webhook(), changes)
        if secret != webhook.current_secret or not secret:
            webhook.new_secret(secret)
        alert_actions.save_webhook(webhook, self.viewer.name)
        return webhook


class AlertRuleSection(ApiSection):
    key, noun, resource = "alert-rules", "alert rule", AlertRules


# A section refers only to those before it.
SECTIONS: tuple[type[Section], ...] = (
    SourceSection,
    AutoscaledPoolSection,
    TeamSection,
    LimitSection,
    RetentionSection,
    WebhookSection,
    AlertRuleSection,
)


def references(rules: Mapping[str, FieldRule], fields: Fields) -> Iterator[tuple[tuple[str | int, ...], str, str]]:
    """Yields the path, the section's key and the name of everything that an entry refers to."""
    for name, value in fields.items():
        items = enumerate(value) if isinstance(value, list) else [(0, value)]
        for index, item in items:
            if name == "source" and item and isinstance(item, str):
                yield (name,), SourceSection.key, item.strip()
            elif rules[name].refers_to:
                yield (name, index), rules[name].refers_to, str(item).strip()
            elif isinstance(item, dict) and not rules[name].secret and item.get("source"):
                yield (name, index, "source"), SourceSection.key, str(item["source"]).strip()

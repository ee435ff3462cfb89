"""Serves alert rules, silences and alerts."""

from datetime import timedelta
from typing import Any

from django.utils import timezone
from rest_framework import exceptions, serializers
from rest_framework.routers import SimpleRouter

from api.common.base import StrictSerializer, TimeField, absolute_url, read_only_text, with_changes
from api.common.filters import ChoiceFilter, FlagFilter, IdFilter, SourceFilters
from api.common.relations import RelatedById, SourceName
from api.common.viewsets import ReadableResource
from api.webhooks import AlertSettingResource, Deliveries, Webhooks
from dashboard.alerts import operator_actions, queries
from dashboard.alerts.models import Alert, AlertExample, AlertRule, RuleKind, Silence
from dashboard.alerts.models.rules import GROUPINGS, LONGEST_SILENCE, TERMS


class FiltersSerializer(StrictSerializer[Any]):
    source = SourceName(required=False, allow_null=True)  # type: ignore[assignment]

    class Meta:
        read_only_fields = ["changed_by"]
        extra_kwargs: dict[str, dict[str, Any]] = {name: {"allow_null": True} for name in TERMS}

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        attrs |= {name: attrs[name] or "" for name in TERMS if name in attrs}
        columns = {name: value for name, value in attrs.items() if name != "webhooks"}
        options: Any = self.Meta  # Each subclass names its model there.
        with_changes(self.instance or options.model(), columns).clean()
        return attrs


class AlertRuleSerializer(FiltersSerializer):
    webhooks = RelatedById(get_query=queries.get_webhook, many=True, required=False)
    group_by = serializers.ListField(
        child=serializers.ChoiceField(GROUPINGS, error_messages={"invalid_choice": "Give namespace or job."}),
        required=False,
        allow_null=True,
        max_length=10,
        help_text="The rule is checked, and alerts, separately for each of these.",
    )

    class Meta(FiltersSerializer.Meta):
        model = AlertRule
        fields = [
            *("id", "name", "kind", "threshold", "window", "hold_for", "repeat_every", "webhooks", "enabled"),
            *("group_by", "announce_every", "source", *TERMS, "changed_by"),
        ]

    def validate_group_by(self, names: list[str] | None) -> list[str]:
        return [name for name in GROUPINGS if name in (names or ())]

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        # A program that knows nothing of these fields may still give a rule this kind.
        unused: dict[str, Any] = {"group_by": [], "announce_every": None}
        return super().validate(unused | attrs if attrs.get("kind") == RuleKind.SOURCE_STALE else attrs)


class AlertRules(AlertSettingResource):
    """A rule says when to alert, and which webhooks to tell."""

    list_query = staticmethod(queries.list_rules)
    get_query = staticmethod(queries.get_rule)
    serializer_class = AlertRuleSerializer

    def store(self, instance: AlertRule | None, changes: dict[str, Any]) -> AlertRule:
        webhooks = changes.pop("webhooks", None)
        rule = with_changes(instance or AlertRule(), changes)
        operator_actions.save_rule(rule, webhooks, self.viewer.name)
        return rule


class SilenceSerializer(FiltersSerializer):
    rule = RelatedById(get_query=queries.get_rule, required=False, allow_null=True)
    expires_at = serializers.DateTimeField(required=False)
    duration = serializers.IntegerField(
        min_value=1,
        max_value=LONGEST_SILENCE,
        required=False,
        write_only=True,
        help_text="Seconds from now, for `expires_at`.",
    )
    active = serializers.BooleanField(read_only=True)

    class Meta(FiltersSerializer.Meta):
        model = Silence
        fields = ["id", "rule", "source", *TERMS, "exact", "comment", "expires_at", "duration", "active", "changed_by"]

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        given = attrs.keys() & {"expires_at", "duration"}
        if len(given) > 1 or not (given or self.instance):
            raise serializers.ValidationError({"expires_at": "Give either expires_at or duration."})
        if "duration" in attrs:
            attrs["expires_at"] = timezone.now() + timedelta(seconds=attrs.pop("duration"))
        return super().validate(attrs)


class SilenceFilters(SourceFilters):
    active = FlagFilter()


class Silences(AlertSettingResource):
    """Until a silence expires, the alerts that it matches notify nobody."""

    list_query = staticmethod(queries.list_silences)
    get_query = staticmethod(queries.get_silence)
    serializer_class = SilenceSerializer
    filters = SilenceFilters
    team_members_write = True

    def store(self, instance: Silence | None, changes: dict[str, Any]) -> Any:
        silence = with_changes(instance or Silence(), changes)
        own = silence.namespace and self.viewer.sees(silence.source_id, silence.namespace)
        if self.viewer.restricted and not own:
            raise exceptions.PermissionDenied("Name a namespace of your teams, and its source if the grant has one.")
        return super().store(instance, changes)


class AlertExampleSerializer(serializers.Serializer[AlertExample]):
    namespace = serializers.CharField()
    job = serializers.CharField()
    name = serializers.CharField()
    node = serializers.CharField(allow_null=True)
    summary = serializers.CharField()
    advice = serializers.CharField()
    count = serializers.IntegerField()
    since = TimeField()
    url = serializers.SerializerMethodField()

    def get_url(self, example: AlertExample) -> str:
        return absolute_url(self.context["request"], example.path)


class AlertSerializer(serializers.ModelSerializer[Alert]):
    source = read_only_text("source_name")  # type: ignore[assignment]
    state = serializers.CharField(help_text="`firing` or `resolved`.")
    stale = serializers.BooleanField(help_text="Its source has gone silent, so it neither repeats nor resolves.")
    reason = read_only_text("labels.reason", allow_null=True)
    pool = read_only_text("labels.pool", allow_null=True)
    node = read_only_text("labels.node", allow_null=True)
    namespace = read_only_text("labels.namespace", allow_null=True)
    job = read_only_text("labels.job", allow_null=True)
    verdict = read_only_text("details.verdict", allow_null=True)
    title = read_only_text("details.title")
    summary = read_only_text("details.summary")
    advice = read_only_text("details.advice")
    value = serializers.FloatField(source="details.value")
    count = serializers.IntegerField(source="details.count")
    examples = AlertExampleSerializer(source="details.examples", many=True)
    url = serializers.SerializerMethodField()
    since = TimeField()
    fired_at = TimeField()
    resolved_at = TimeField(allow_null=True)
    resolution = serializers.SerializerMethodField()

    class Meta:
        model = Alert
        fields = [
            *("id", "state", "silenced", "stale", "rule", "rule_name", "kind", "threshold", "value", "source"),
            *("reason", "verdict", "pool", "node", "title", "summary", "advice", "url", "count", "examples"),
            *("namespace", "job", "since", "fired_at", "resolved_at", "resolution"),
        ]

    def get_url(self, alert: Alert) -> str:
        return absolute_url(self.context["request"], alert.details.path)

    def get_resolution(self, alert: Alert) -> str | None:
        return alert.resolution or None


class AlertFilters(SourceFilters):
    state = ChoiceFilter(["firing", "resolved"])
    kind = ChoiceFilter(RuleKind)
    rule = IdFilter()
    silenced = FlagFilter()


class Alerts(ReadableResource):
    """An alert is listed from when it fires, and stays after it has resolved."""

    list_query = staticmethod(queries.list_alerts)
    get_query = staticmethod(queries.get_alert)
    serializer_class = AlertSerializer
    filters = AlertFilters


router = SimpleRouter()
router.register("webhooks", Webhooks, basename="webhooks")
router.register("alert-rules", AlertRules, basename="alert-rules")
router.register("alerts", Alerts, basename="alerts")
router.register("silences", Silences, basename="silences")
router.register("deliveries", Deliveries, basename="deliveries")
urlpatterns = router.urls

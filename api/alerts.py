from copy import copy
from datetime import timedelta
from typing import Any

import django_filters
from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema_field
from rest_framework import mixins, serializers
from rest_framework.routers import SimpleRouter

from api.common.base import SourceScopedViewSet, StrictSerializer, TimeField, absolute, read_only_text
from api.common.filters import FlagFilter, IdFilter, SourceFilterSet
from api.common.pagination import LARGEST_ID
from api.webhooks import AuthoredViewSet, Deliveries, Webhooks
from dashboard.alerts.models import Alert, AlertExample, AlertRule, RuleKind, Silence, Webhook
from dashboard.alerts.models.rules import LONGEST_SILENCE, TERMS
from dashboard.ledger.models import Source

ID = serializers.IntegerField(min_value=1, max_value=LARGEST_ID)


class SourceName(serializers.SlugRelatedField[Source]):
    def to_internal_value(self, data: Any) -> Source:
        return super().to_internal_value(serializers.CharField(max_length=64).run_validation(data))


class FiltersSerializer(StrictSerializer[Any]):
    source = SourceName("name", queryset=Source.objects.all(), required=False, allow_null=True)  # type: ignore[assignment]

    class Meta:
        read_only_fields = ["changed_by"]
        extra_kwargs: dict[str, dict[str, Any]] = {name: {"allow_null": True} for name in TERMS}

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        attrs |= {name: attrs[name] or "" for name in TERMS if name in attrs}
        draft = copy(self.instance) if self.instance else self.Meta.model()
        for name in attrs.keys() - {"webhooks"}:
            setattr(draft, name, attrs[name])
        draft.clean()
        return attrs


class AlertRuleSerializer(FiltersSerializer):
    webhooks = serializers.PrimaryKeyRelatedField(
        many=True, queryset=Webhook.objects.all(), pk_field=ID, required=False
    )

    class Meta(FiltersSerializer.Meta):
        model = AlertRule
        fields = [
            *("id", "name", "kind", "threshold", "window", "hold_for", "repeat_every", "webhooks", "enabled"),
            *("source", *TERMS, "changed_by"),
        ]


class AlertRules(AuthoredViewSet):
    """When to alert, and whom."""

    queryset = AlertRule.objects.select_related("source").prefetch_related("webhooks")
    serializer_class = AlertRuleSerializer


class SilenceSerializer(FiltersSerializer):
    rule = serializers.PrimaryKeyRelatedField(
        queryset=AlertRule.objects.all(), pk_field=ID, required=False, allow_null=True
    )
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
        fields = ["id", "rule", "source", *TERMS, "comment", "expires_at", "duration", "active", "changed_by"]

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        given = attrs.keys() & {"expires_at", "duration"}
        if len(given) > 1 or not (given or self.instance):
            raise serializers.ValidationError({"expires_at": "Give either expires_at or duration."})
        if "duration" in attrs:
            attrs["expires_at"] = timezone.now() + timedelta(seconds=attrs.pop("duration"))
        return super().validate(attrs)


class SilenceFilter(SourceFilterSet):
    active = FlagFilter(method="in_force")

    @extend_schema_field(bool)
    def in_force(self, rows: QuerySet[Silence], _: str, wanted: bool) -> QuerySet[Silence]:
        return (rows.filter if wanted else rows.exclude)(expires_at__gt=timezone.now())


class Silences(AuthoredViewSet):
    """Until it expires, what a silence matches notifies nobody."""

    queryset = Silence.objects.select_related("source")
    serializer_class = SilenceSerializer
    filterset_class = SilenceFilter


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
        return absolute(self.context["request"], example.path)


class AlertSerializer(serializers.ModelSerializer[Alert]):
    source = read_only_text("source_name")  # type: ignore[assignment]
    state = serializers.CharField(help_text="`firing` or `resolved`.")
    stale = serializers.BooleanField(help_text="Its source has gone silent, so it neither repeats nor resolves.")
    reason = read_only_text("labels.reason", allow_null=True)
    pool = read_only_text("labels.pool", allow_null=True)
    node = read_only_text("labels.node", allow_null=True)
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
            *("since", "fired_at", "resolved_at", "resolution"),
        ]

    def get_url(self, alert: Alert) -> str:
        return absolute(self.context["request"], alert.details.path)

    def get_resolution(self, alert: Alert) -> str | None:
        return alert.resolution or None


class AlertFilter(SourceFilterSet):
    state = django_filters.ChoiceFilter(choices=[(s, s) for s in ("firing", "resolved")], method="in_state")
    kind = django_filters.ChoiceFilter(choices=RuleKind.choices)
    rule = IdFilter()
    silenced = FlagFilter()

    def in_state(self, rows: QuerySet[Alert], _: str, state: str) -> QuerySet[Alert]:
        return rows.filter(resolved_at__isnull=state == "firing")


class Alerts(mixins.ListModelMixin, mixins.RetrieveModelMixin, SourceScopedViewSet[Alert]):
    """Alerts that fire, or did."""

    queryset = Alert.objects.filter(fired_at__isnull=False).select_related("source")
    serializer_class = AlertSerializer
    filterset_class = AlertFilter


router = SimpleRouter()
router.register("webhooks", Webhooks)
router.register("alert-rules", AlertRules)
router.register("alerts", Alerts)
router.register("silences", Silences)
router.register("deliveries", Deliveries)
urlpatterns = router.urls

"""Serves webhooks and the messages that were sent to them."""

from typing import Any

from django.core.exceptions import ValidationError
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, status
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from api.common.authentication import viewer_of
from api.common.base import TimeField, with_changes
from api.common.filters import ChoiceFilter, IdFilter
from api.common.relations import RelatedById
from api.common.viewsets import EditableResource, ReadableResource
from dashboard.access.queries import get_team
from dashboard.alerts import addresses, headers, operator_actions, outbox, queries
from dashboard.alerts.models import Delivery, Webhook
from dashboard.alerts.models.webhooks import WebhookHealth


class AlertSettingResource(EditableResource):
    """Alert settings may concern any source, so a token that is bound to one cannot use them."""

    per_source = False

    def store(self, instance: Any, changes: dict[str, Any]) -> Any:
        setting = with_changes(instance or self.get_serializer().Meta.model(), changes)  # type: ignore[attr-defined]
        operator_actions.save(setting, self.viewer.name)
        return setting

    def remove(self, instance: Any) -> None:
        operator_actions.delete(instance)


def is_admin(serializer: serializers.BaseSerializer[Any]) -> bool:
    return viewer_of(serializer.context["request"]).operator


class WebhookSerializer(serializers.ModelSerializer[Webhook]):
    url = serializers.CharField(
        max_length=addresses.LONGEST_URL,
        help_text="Without the admin scope, only its scheme, host and port are shown.",
    )
    headers = serializers.DictField(
        child=serializers.CharField(),
        write_only=True,
        required=False,
        allow_null=True,
        help_text="Sent with every message, and stored encrypted. They replace the stored ones, so {} removes those.",
    )
    team = RelatedById(
        get_query=get_team, required=False, allow_null=True, help_text="It then hears only of this team's work."
    )
    health = serializers.ChoiceField(WebhookHealth.choices, read_only=True)
    error = serializers.CharField(source="record.error", read_only=True, help_text="If the latest attempt failed.")
    waiting = serializers.IntegerField(source="record.waiting", read_only=True, help_text="Undelivered messages.")
    gone_at = TimeField(allow_null=True, help_text="When a 410 turned it off.")
    rotated_at = TimeField(allow_null=True)

    class Meta:
        model = Webhook
        fields = [
            *("id", "name", "url", "format", "team", "headers", "enabled"),
            *("health", "error", "waiting", "gone_at", "rotated_at", "changed_by"),
        ]
        read_only_fields = ["changed_by"]

    @property
    def stored(self) -> Webhook:
        return self.instance if isinstance(self.instance, Webhook) else Webhook()

    def validate_url(self, url: str) -> str:
        """A stored URL is not checked again, so that a webhook at a forbidden address can still be turned off."""
        if url != self.stored.url:
            addresses.valid_url(url)
        return url

    def validate_headers(self, given: dict[str, str] | None) -> dict[str, str]:
        headers.check((given or {}).items())
        return given or {}

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        try:
            headers.check_change(self.stored, attrs.get("url", self.stored.url), attrs.get("headers"))
        except ValidationError as error:
            raise serializers.ValidationError({"headers": error.messages}) from None
        return attrs

    def to_representation(self, instance: Webhook) -> dict[str, Any]:
        shown = super().to_representation(instance)
        return shown if is_admin(self) else shown | {"url": instance.origin}


class WebhookWithSecretSerializer(WebhookSerializer):
    secret = serializers.CharField(read_only=True, help_text="It cannot be shown again.")

    class Meta(WebhookSerializer.Meta):
        fields = [*WebhookSerializer.Meta.fields, "secret"]


class DeliverySerializer(serializers.ModelSerializer[Delivery]):
    created_at = TimeField()
    attempted_at = TimeField(allow_null=True)
    next_attempt_at = TimeField(allow_null=True)
    error = serializers.CharField(source="problem", read_only=True)
    reply = serializers.SerializerMethodField(help_text="Its first 2 KB. Null without the admin scope.")

    class Meta:
        model = Delivery
        fields = read_only_fields = [
            *("id", "message_id", "webhook", "alert", "type", "title", "body", "state", "attempts", "status"),
            *("error", "reply", "created_at", "attempted_at", "next_attempt_at"),
        ]

    def get_reply(self, delivery: Delivery) -> str | None:
        return delivery.reply if is_admin(self) else None


class Webhooks(AlertSettingResource):
    """A webhook is an address to which alerts are sent."""

    list_query = staticmethod(queries.list_webhooks)
    get_query = staticmethod(queries.get_webhook)
    serializer_class = WebhookSerializer

    def store(self, instance: Webhook, changes: dict[str, Any]) -> Webhook:
        webhook = with_changes(instance, changes)
        operator_actions.save_webhook(webhook, self.viewer.name)
        return webhook

    @extend_schema(responses={201: WebhookWithSecretSerializer})
    def create(self, request: Request) -> Response:
        given = self.get_serializer(data=request.data)
        given.is_valid(raise_exception=True)
        return Response(self.with_new_secret(Webhook(**given.validated_data)), status.HTTP_201_CREATED)

    @extend_schema(request=None, responses=WebhookWithSecretSerializer)
    @action(["POST"], detail=True)
    def rotate(self, request: Request, pk: str) -> Response:
        """Makes a new secret. For a day, messages are signed with the previous one too."""
        with self.locked():
            return Response(self.with_new_secret(self.get_object()))

    def with_new_secret(self, webhook: Webhook) -> dict[str, Any]:
        secret = operator_actions.save_with_new_secret(webhook, self.viewer.name)
        return {**self.get_serializer(webhook).data, "secret": secret}

    @extend_schema(request=None, responses={202: DeliverySerializer})
    @action(["POST"], detail=True)
    def test(self, request: Request, pk: str) -> Response:
        """Queues a test message, which is tried once. Its delivery shows the reply."""
        webhook = self.get_object()
        if not webhook.enabled:
            raise serializers.ValidationError({"enabled": ["The webhook is turned off. Turn it on first."]})
        shown = DeliverySerializer(outbox.post_test(webhook), context=self.get_serializer_context())
        return Response(shown.data, status.HTTP_202_ACCEPTED)


class DeliveryFilters(serializers.Serializer[None]):
    webhook = IdFilter()
    alert = IdFilter()
    state = ChoiceFilter(Delivery.State)


class Deliveries(ReadableResource):
    """A delivery is one message to one webhook, with the outcome of its latest attempt."""

    list_query = staticmethod(queries.list_deliveries)
    get_query = staticmethod(queries.get_delivery)
    serializer_class = DeliverySerializer
    filters = DeliveryFilters
    per_source = False

    @extend_schema(request=None, responses={202: DeliverySerializer})
    @action(["POST"], detail=True)
    def resend(self, request: Request, pk: str) -> Response:
        """Sends the message again under the same id."""
        outbox.resend(self.get_object())
        return Response(self.get_serializer(self.get_object()).data, status.HTTP_202_ACCEPTED)

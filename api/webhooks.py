from typing import Any

import django_filters
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, status, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from api.common.authentication import rights_of
from api.common.base import TimeField
from api.common.filters import IdFilter
from dashboard.access.models import TokenScope
from dashboard.alerts import addresses, outbox
from dashboard.alerts.models import Delivery, Webhook
from dashboard.common import live


class AuthoredViewSet(viewsets.ModelViewSet[Any]):
    lookup_value_regex = "[0-9]{1,18}"

    def perform_create(self, serializer: serializers.BaseSerializer[Any]) -> None:
        serializer.save(changed_by=rights_of(self.request).name[:200])
        live.publish("alerts")

    perform_update = perform_create


def is_admin(serializer: serializers.BaseSerializer[Any]) -> bool:
    return TokenScope.ADMIN in rights_of(serializer.context["request"]).scopes


class WebhookSerializer(serializers.ModelSerializer[Webhook]):
    url = serializers.CharField(
        max_length=addresses.LONGEST_URL,
        validators=[addresses.valid_url],
        help_text="Without the admin scope, only its scheme, host and port are shown.",
    )
    gone_at = TimeField(allow_null=True, help_text="When a 410 turned it off.")
    rotated_at = TimeField(allow_null=True)

    class Meta:
        model = Webhook
        fields = ["id", "name", "url", "format", "enabled", "gone_at", "rotated_at", "changed_by"]
        read_only_fields = ["changed_by"]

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
    reply = serializers.SerializerMethodField(help_text="Its first 2 KB. Null without the admin scope.")

    class Meta:
        model = Delivery
        fields = read_only_fields = [
            *("id", "message_id", "webhook", "alert", "type", "title", "body", "state", "attempts", "status"),
            *("error", "reply", "created_at", "attempted_at", "next_attempt_at"),
        ]

    def get_reply(self, delivery: Delivery) -> str | None:
        return delivery.reply if is_admin(self) else None


class Webhooks(AuthoredViewSet):
    """Where alerts are sent."""

    queryset = Webhook.objects.all()
    serializer_class = WebhookSerializer

    @extend_schema(responses={201: WebhookWithSecretSerializer})
    def create(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        given = self.get_serializer(data=request.data)
        given.is_valid(raise_exception=True)
        return Response(self.with_new_secret(Webhook(**given.validated_data)), status.HTTP_201_CREATED)

    @extend_schema(request=None, responses=WebhookWithSecretSerializer)
    @action(["POST"], detail=True)
    def rotate(self, request: Request, pk: str) -> Response:
        """Makes a new secret. For a day, messages are signed with the previous one too."""
        return Response(self.with_new_secret(self.get_object()))

    def with_new_secret(self, webhook: Webhook) -> dict[str, Any]:
        secret = webhook.new_secret()
        webhook.changed_by = rights_of(self.request).name[:200]
        webhook.save()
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


class DeliveryFilter(django_filters.FilterSet):  # type: ignore[misc]
    webhook = IdFilter()
    alert = IdFilter()
    state = django_filters.ChoiceFilter(choices=Delivery.State.choices)


class Deliveries(viewsets.ReadOnlyModelViewSet[Delivery]):
    """Each message to each webhook, with the outcome of its latest attempt."""

    queryset = Delivery.objects.select_related("webhook")
    serializer_class = DeliverySerializer
    filterset_class = DeliveryFilter
    lookup_value_regex = AuthoredViewSet.lookup_value_regex

    @extend_schema(request=None, responses={202: DeliverySerializer})
    @action(["POST"], detail=True)
    def resend(self, request: Request, pk: str) -> Response:
        """Sends it again under the same id."""
        delivery = self.get_object()
        outbox.resend(delivery)
        delivery.refresh_from_db()
        return Response(self.get_serializer(delivery).data, status.HTTP_202_ACCEPTED)

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.html import format_html

from dashboard.alerts import outbox
from dashboard.alerts.models import Delivery
from dashboard.common.admin_buttons import button_route, change_permission
from dashboard.common.read_only_admin import ReadOnlyAdmin
from dashboard.wording import clipped, clock_time, counted


@admin.register(Delivery)
class DeliveryAdmin(ReadOnlyAdmin[Delivery]):
    list_display = ["message", "webhook", "state", "answer"]
    list_filter = ["state", "webhook"]
    list_select_related = ["webhook"]
    show_full_result_count = False
    readonly_fields = [
        *("message_id", "webhook", "type", "title", "queued", "state", "attempts", "last_attempt", "next_attempt"),
        *("outcome", "reply", "body"),
    ]
    fields = tuple(readonly_fields)
    actions = ["resend"]

    def queued(self, delivery: Delivery) -> str:
        return clock_time(delivery.created_at)

    def last_attempt(self, delivery: Delivery) -> str:
        return clock_time(delivery.attempted_at) if delivery.attempted_at else "-"

    def next_attempt(self, delivery: Delivery) -> str:
        return clock_time(delivery.next_attempt_at) if delivery.next_attempt_at else "-"

    def message(self, delivery: Delivery) -> str:
        return format_html("{}<br><small>{}, {}</small>", delivery.title, delivery.type, self.queued(delivery))

    def answer(self, delivery: Delivery) -> str:
        return format_html("{}<br><small>{}</small>", delivery.outcome, clipped(delivery.reply, 80))

    def get_urls(self) -> list[URLPattern]:
        return [button_route(self, "resend", self.resend_view), *super().get_urls()]

    def resend_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        self.resend(request, Delivery.objects.filter(pk=pk))
        return redirect("admin:alerts_delivery_change", pk)

    def has_resend_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm(change_permission(self))

    @admin.action(description="Resend", permissions=["resend"])
    def resend(self, request: HttpRequest, queryset: QuerySet[Delivery]) -> None:
        chosen = list(queryset.order_by("pk"))
        for delivery in chosen:
            outbox.resend(delivery)
            self.log_change(request, delivery, "Resent.")
        messages.success(request, f"{counted(len(chosen), 'message')} will be sent again.")
        for webhook in {delivery.webhook for delivery in chosen if not delivery.webhook.enabled}:
            messages.warning(request, f"{webhook} is turned off, so its messages wait until it is turned on.")

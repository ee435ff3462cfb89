"""Collects the routes of the API, its schema and `/metrics`."""

from django.urls import include, path
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView
from rest_framework.routers import SimpleRouter

from api import ledger, metrics, waits

router = SimpleRouter()
router.register("sources", ledger.Sources, basename="sources")
router.register("waits", waits.Waits, basename="waits")
router.register("nodes", ledger.Nodes, basename="nodes")
router.register("work", ledger.Works, basename="work")
router.register("allocations", ledger.Allocations, basename="allocations")

FEATURES = (
    *("events", "failures", "delays", "estimates", "limits", "gate.views", "boosts", "alerts", "ci"),
    *("teams", "history", "whatif", "configuration.views"),
)

urlpatterns = [
    path("api/v1/", include(router.urls)),
    *(path("api/v1/", include(f"api.{feature}")) for feature in FEATURES),
    *metrics.urlpatterns,
    path("api/schema/", SpectacularAPIView.as_view(), name="schema"),
    path("api/docs/", SpectacularSwaggerSplitView.as_view(url_name="schema"), name="api-docs"),
]

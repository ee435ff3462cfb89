from django.urls import include, path
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView
from rest_framework.routers import SimpleRouter

from api import ledger, metrics, waits

router = SimpleRouter()
router.register("sources", ledger.Sources)
router.register("waits", waits.Waits)
router.register("nodes", ledger.Nodes)
router.register("work", ledger.Works)
router.register("allocations", ledger.Allocations)

FEATURES = ("events", "failures", "delays", "limits", "gate.views", "boosts", "alerts")

urlpatterns = [
    path("api/v1/", include(router.urls)),
    *(path("api/v1/", include(f"api.{feature}")) for feature in FEATURES),
    *metrics.urlpatterns,
    path("api/schema/", SpectacularAPIView.as_view(), name="schema"),
    path("api/docs/", SpectacularSwaggerSplitView.as_view(url_name="schema"), name="api-docs"),
]

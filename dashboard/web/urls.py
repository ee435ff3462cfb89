from django.contrib.auth.views import LogoutView
from django.urls import include, path

from dashboard.web import accounts, nodes, sign_on, tokens, waiting, why

FEATURES = ("failures", "delays", "limits", "alerts", "check", "capacity")

urlpatterns = [
    path("", waiting.waiting, name="waiting"),
    path("work/<id:pk>/", why.work, name="why"),
    path("nodes/", nodes.nodes, name="nodes"),
    path("nodes/<id:pk>/", nodes.node, name="node"),
    *(path("", include(f"dashboard.web.{feature}")) for feature in FEATURES),
    path("login/", accounts.SignIn.as_view(), name="login"),
    *sign_on.urlpatterns,
    *tokens.urlpatterns,
    path("logout/", LogoutView.as_view(), name="logout"),
    path("password/", accounts.ChangePassword.as_view(), name="password"),
    path("setup/<str:key>/", accounts.first_operator, name="setup"),
    path("demo/add/", accounts.add_demo, name="add-demo"),
    path("demo/remove/", accounts.remove_demo, name="remove-demo"),
]

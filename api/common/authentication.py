"""Finds out who sent a request to the API, and whether they may."""

from typing import Any

from django.conf import settings
from django.contrib.auth.models import AnonymousUser
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework import authentication, exceptions, permissions
from rest_framework.request import Request

from dashboard.access import rights
from dashboard.common.viewer import TokenScope, Viewer

KNOWN_TOKENS = "whywait.known_tokens"  # Under this key, an ASGI scope may have viewers that were just looked up.


def secret_in(authorization: str) -> str | None:
    scheme, _, secret = authorization.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else None


def bearer_secret(request: Request) -> str | None:
    return secret_in(request.META.get("HTTP_AUTHORIZATION", ""))


class BearerToken(authentication.BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[AnonymousUser, Viewer] | None:
        if (secret := bearer_secret(request)) is None:
            return None
        if found := getattr(request, "scope", {}).get(KNOWN_TOKENS, {}).get(secret) or rights.of_token(secret):
            return AnonymousUser(), found
        paused = " If it is a personal token, sign in to whywait again." if settings.OIDC.issuer else ""
        raise exceptions.AuthenticationFailed(f"The token is unknown or has expired.{paused}")

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = BearerToken
    name = "token"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


def viewer_of(request: Request) -> Viewer:
    """Works out a person's rights once for each request, and keeps them where a token's are."""
    if not isinstance(request.auth, Viewer):
        request.auth = rights.of_user(request.user)
    return request.auth


class HasScope(permissions.BasePermission):
    """Reading needs the `read` scope. Writing needs the view's `write_scope`, which is `admin` by default.

    A token bound to a source may use only the views that set `per_source`. A signed-in team member may also write
    to the views that set `team_members_write`.
    """

    def has_permission(self, request: Request, view: Any) -> bool:
        viewer = viewer_of(request)
        if not viewer.scopes:
            raise exceptions.NotAuthenticated("Sign in, or send the header Authorization: Bearer TOKEN.")
        needed = (
            TokenScope.READ
            if request.method in permissions.SAFE_METHODS
            else getattr(view, "write_scope", TokenScope.ADMIN)
        )
        by_team = needed == TokenScope.ADMIN and viewer.team_member and getattr(view, "team_members_write", False)
        if needed not in viewer.scopes and not by_team:
            raise exceptions.PermissionDenied(f"This needs the {needed} scope.")
        if viewer.source_id is not None and not getattr(view, "per_source", False):
            raise exceptions.PermissionDenied("This needs a token that is not bound to one source.")
        return True

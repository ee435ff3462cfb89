from typing import Any

from django.contrib.auth.models import AnonymousUser
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework import authentication, exceptions, permissions
from rest_framework.request import Request

from dashboard.access import rights
from dashboard.access.models import TokenScope
from dashboard.access.rights import Rights


def bearer_secret(request: Request) -> str | None:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else None


class BearerToken(authentication.BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[AnonymousUser, Rights] | None:
        if (secret := bearer_secret(request)) is None:
            return None
        if found := rights.of_token(secret):
            return AnonymousUser(), found
        raise exceptions.AuthenticationFailed("The token is unknown or has expired.")

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = BearerToken
    name = "token"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


def rights_of(request: Request) -> Rights:
    return request.auth if isinstance(request.auth, Rights) else rights.of_user(request.user)


class HasScope(permissions.BasePermission):
    """Reading needs `read`, and writing the view's `write_scope`, by default `admin`.

    A token bound to a source may use only a view that says `per_source`, and that view shows it only that source.
    """

    def has_permission(self, request: Request, view: Any) -> bool:
        held = rights_of(request)
        if not held.scopes:
            raise exceptions.NotAuthenticated("Sign in, or send the header Authorization: Bearer TOKEN.")
        needed = (
            TokenScope.READ
            if request.method in permissions.SAFE_METHODS
            else getattr(view, "write_scope", TokenScope.ADMIN)
        )
        if needed not in held.scopes:
            raise exceptions.PermissionDenied(f"This needs the {needed} scope.")
        if held.source_id is not None and not getattr(view, "per_source", False):
            raise exceptions.PermissionDenied("This needs a token that is not bound to one source.")
        return True

"""Talks to the OpenID Connect provider. Authlib checks the state, the nonce, PKCE and the ID token."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import requests
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.django_client import OAuth
from django.conf import settings
from django.http import HttpRequest
from joserfc.errors import JoseError

from dashboard.access.identities import Claims, SignOnFailed
from dashboard.wording import clipped, printable

TIMEOUT = 5
USUAL_SCOPES = ("profile", "email")
WRONG_CLIENT = "The identity provider does not accept whywait's client ID and secret."
EXPLANATIONS = {
    "access_denied": "Consent was refused, or the identity provider does not let you use whywait.",
    "invalid_client": f"{WRONG_CLIENT} An operator must check WHYWAIT_OIDC_CLIENT_ID and WHYWAIT_OIDC_CLIENT_SECRET.",
    "invalid_scope": "The identity provider refuses a scope. An operator must set WHYWAIT_OIDC_SCOPES.",
    "mismatching_issuer": "The identity provider has another name. An operator must check WHYWAIT_OIDC_ISSUER.",
}
EXPLANATIONS["unauthorized_client"] = EXPLANATIONS["invalid_client"]


def connect() -> Any:
    """Returns a client that has just read the provider's metadata.

    The metadata is not cached, so that a person is told when the provider is down, and not sent to a dead address.
    """
    client: Any = OAuth().register(
        "provider",
        client_id=settings.OIDC.client_id,
        client_secret=settings.OIDC.client_secret,
        server_metadata_url=f"{settings.OIDC.issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={"code_challenge_method": "S256", "default_timeout": TIMEOUT},
    )
    methods = client.load_server_metadata().get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
    if "client_secret_basic" not in methods:
        client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
    return client


def begin(request: HttpRequest, callback_url: str, next_path: str) -> str:
    """Returns the provider's URL to send the browser to."""
    with explained_failures():
        client = connect()
        # Some providers send groups only for a scope of that name, and others refuse a scope that they do not list.
        offered = client.server_metadata.get("scopes_supported") or USUAL_SCOPES
        usual = [scope for scope in (*USUAL_SCOPES, "groups", settings.OIDC.groups_claim) if scope in offered]
        scope = " ".join(dict.fromkeys(["openid", *(settings.OIDC.scopes or usual)]))
        started = client.create_authorization_url(callback_url, scope=scope)
    client.save_authorize_data(request, redirect_uri=callback_url, next=next_path, **started)
    return str(started["url"])


def finish(request: HttpRequest) -> tuple[Claims, str]:
    """Returns who has signed in, and the path that `begin` was given."""
    with explained_failures():
        client = connect()
        # Authlib would report an `error` parameter first, and so show the text of any link as the provider's.
        started = client.framework.get_state_data(request.session, request.GET.get("state"))
        if not started:
            raise SignOnFailed("This sign-in has expired, was used already, or began in another browser.", 400)
        audience = {"essential": True, "values": [settings.OIDC.client_id]}
        token = client.authorize_access_token(request, claims_options={"aud": audience})
        if "id_token" not in token:
            raise SignOnFailed("The identity provider sent no ID token.", 502)
        identity = claims = token["userinfo"]
        # Many providers put only the subject in the ID token.
        incomplete = groups_in(claims) is None or not name_in(claims)
        if incomplete and "userinfo_endpoint" in client.server_metadata:
            claims = {**client.userinfo(token=token), **identity}
    return Claims(identity["iss"], str(identity["sub"]), name_in(claims), groups_in(claims)), started["next"]


def name_in(claims: Mapping[str, Any]) -> str:
    return str(claims.get("preferred_username") or claims.get("email") or "")


def groups_in(claims: Mapping[str, Any]) -> list[str] | None:
    """Returns None if the claim is missing. A name with dots may be a path, as Keycloak's `realm_access.roles` is."""
    name = settings.OIDC.groups_claim
    found: Any = claims
    for part in [name] if name in claims else name.split("."):
        found = found.get(part) if isinstance(found, Mapping) else None
    if isinstance(found, str):
        return [found]
    return [str(group) for group in found if isinstance(group, str | int)] if isinstance(found, list) else None


@contextmanager
def explained_failures() -> Iterator[None]:
    issuer = settings.OIDC.issuer
    try:
        yield
    except (AuthlibBaseError, JoseError) as error:
        explanation = EXPLANATIONS.get(error.error or "", "The identity provider's answer was an error, or not valid.")
        detail = printable(clipped(": ".join(filter(None, [error.error, error.description])), 300))
        raise SignOnFailed(explanation, 403 if error.error == "access_denied" else 502, detail) from None
    except requests.exceptions.SSLError:
        advice = "An operator can name its authority's file in REQUESTS_CA_BUNDLE."
        raise SignOnFailed(f"whywait does not trust the certificate of {issuer}. {advice}", 502) from None
    except (requests.ConnectionError, requests.Timeout):
        raise SignOnFailed(f"The identity provider at {issuer} cannot be reached. Try again later.", 502) from None
    except requests.HTTPError as error:
        detail = printable(clipped(str(error), 300))
        raise SignOnFailed(
            f"The identity provider at {issuer} is down, or the address is wrong.", 502, detail
        ) from None
    # Authlib raises these when a reply is not the JSON object that it expects.
    except (requests.RequestException, ValueError, LookupError, AttributeError, TypeError, RuntimeError) as error:
        message = f"{issuer} does not answer as an OpenID Connect provider. An operator must check WHYWAIT_OIDC_ISSUER."
        raise SignOnFailed(message, 502, type(error).__name__) from None

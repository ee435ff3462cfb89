"""What a token or a person may do."""

import hashlib
import secrets
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from django.contrib.auth.models import AnonymousUser, User
from django.db import OperationalError
from django.utils import timezone

from dashboard.access.models import Scope, Token

ADMIN_SCOPES = frozenset({Scope.READ, Scope.LOGS, Scope.GATE, Scope.ADMIN})
NOTE_USE_EVERY = timedelta(minutes=5)


class Rights(NamedTuple):
    name: str = ""  # For the record of who changed what.
    scopes: frozenset[str] = frozenset()
    source_id: int | None = None


def digest_of(secret: str) -> str:
    # The secret is random and long, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def mint(token: Token) -> str:
    """Saves the token and returns its secret, which cannot be had again."""
    secret = f"ww_{secrets.token_urlsafe(32)}"
    token.digest = digest_of(secret)
    token.save()
    return secret


def of_token(secret: str) -> Rights | None:
    token, now = Token.objects.filter(digest=digest_of(secret)).first(), timezone.now()
    if token is None or (token.expires_at and token.expires_at <= now):
        return None
    if token.last_used_at is None or now - token.last_used_at > NOTE_USE_EVERY:
        with suppress(OperationalError):  # A full disk need not stop anybody reading.
            Token.objects.filter(pk=token.pk).update(last_used_at=now)
    scopes = frozenset(token.scopes) | (ADMIN_SCOPES if Scope.ADMIN in token.scopes else frozenset())
    return Rights(f"token {token.name}", scopes, token.source_id)


def of_user(user: User | AnonymousUser) -> Rights:
    if not user.is_active:
        return Rights()
    if user.is_superuser:
        return Rights(user.get_username(), ADMIN_SCOPES)
    logs = {Scope.LOGS} if user.has_perm("access.read_logs") else set()
    return Rights(user.get_username(), frozenset({Scope.READ, *logs}))

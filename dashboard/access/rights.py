"""Works out what a token or a person may do, and returns that as a `Viewer`."""

import hashlib
import secrets
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta

from django.contrib.auth.models import AnonymousUser, User
from django.db import OperationalError
from django.utils import timezone

from dashboard.access.models import Token
from dashboard.common.viewer import TokenScope, Viewer
from dashboard.ledger.transactions import write_transaction

ADMIN_SCOPES = frozenset({TokenScope.READ, TokenScope.LOGS, TokenScope.GATE, TokenScope.ADMIN})
NOTE_USE_EVERY = timedelta(minutes=5)
NOTE_USE_TIMEOUT = 0.3


def digest_of(secret: str) -> str:
    # The secret is random and long, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def mint(token: Token) -> str:
    """Saves the token and returns its secret. Only a digest is stored, so the secret cannot be shown again."""
    secret = f"ww_{secrets.token_urlsafe(32)}"
    token.digest = digest_of(secret)
    token.save()
    return secret


def of_token(secret: str) -> Viewer | None:
    return of_tokens([secret]).get(secret)


def of_tokens(given: Collection[str]) -> dict[str, Viewer]:
    """Returns the viewer for each secret that belongs to a token that has not expired."""
    by_digest, now = {digest_of(secret): secret for secret in given}, timezone.now()
    tokens = [t for t in Token.objects.filter(digest__in=by_digest) if t.expires_at is None or t.expires_at > now]
    if used := [
        token.pk for token in tokens if token.last_used_at is None or now - token.last_used_at > NOTE_USE_EVERY
    ]:
        note_use(used, now)
    found = {}
    for token in tokens:
        scopes = frozenset(token.scopes) | (ADMIN_SCOPES if TokenScope.ADMIN in token.scopes else frozenset())
        found[by_digest[token.digest]] = Viewer(scopes, token.source_id, f"token {token.name}")
    return found


def note_use(token_ids: list[int], now: datetime) -> None:
    """Sets `last_used_at`. If the database is busy or the disk is full, it leaves that to a later request."""
    with suppress(OperationalError), write_transaction(urgent=True, timeout=NOTE_USE_TIMEOUT):
        Token.objects.filter(pk__in=token_ids).update(last_used_at=now)


def of_user(user: User | AnonymousUser) -> Viewer:
    if not user.is_active:
        return Viewer()
    if user.is_superuser:
        return Viewer(ADMIN_SCOPES, name=user.get_username())
    logs = {TokenScope.LOGS} if user.has_perm("access.read_logs") else set()
    return Viewer(frozenset({TokenScope.READ, *logs}), name=user.get_username())

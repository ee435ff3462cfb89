"""Works out what a token or a person may do, and returns that as a `Viewer`."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

from django.conf import settings
from django.contrib.auth.models import AnonymousUser, User
from django.db import OperationalError
from django.db.models import F
from django.utils import timezone

from dashboard.access.models import (
    GROUP_PLACEHOLDER,
    SCOPES_BEYOND_A_TEAM,
    Grant,
    Team,
    TeamMember,
    Token,
    matched_groups,
)
from dashboard.common import live
from dashboard.common.viewer import NamespaceGrant, TokenScope, Viewer
from dashboard.ledger.transactions import write_transaction

ADMIN_SCOPES = frozenset({TokenScope.READ, TokenScope.LOGS, TokenScope.GATE, TokenScope.ADMIN})
RIGHTS_TOPIC = "rights"  # When this is published, each open page checks its reader's rights before its next update.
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
    # The gate checks tokens all the time, so their grants come in the same query, as one row for each.
    rows = Token.objects.filter(digest__in=by_digest).annotate(
        granted=F("team__grants__namespace"),
        granted_in=F("team__grants__source"),
        with_logs=F("team__grants__logs"),
        source_kind=F("source__kind"),
    )
    tokens: dict[int, tuple[Token, str]] = {}
    grants: dict[int, set[NamespaceGrant]] = defaultdict(set)
    for row in rows:
        if row.expires_at is None or row.expires_at > now:
            tokens[row.pk] = row, row.source_kind or ""
            if row.granted and GROUP_PLACEHOLDER not in row.granted:
                grants[row.pk].add(NamespaceGrant(row.granted, row.granted_in, row.with_logs))
    if used := [pk for pk, (t, _) in tokens.items() if t.last_used_at is None or now - t.last_used_at > NOTE_USE_EVERY]:
        note_use(used, now)
    viewers = {
        by_digest[token.digest]: viewer_of_token(token, kind, grants[pk]) for pk, (token, kind) in tokens.items()
    }
    return {secret: viewer for secret, viewer in viewers.items() if viewer}


def viewer_of_token(token: Token, source_kind: str, team_grants: set[NamespaceGrant]) -> Viewer | None:
    scopes = frozenset(token.scopes) | (ADMIN_SCOPES if TokenScope.ADMIN in token.scopes else frozenset())
    viewer = Viewer(scopes, token.source_id, f"token {token.name}", source_kind=source_kind)
    if token.owner:
        if (until := groups_trusted_until(token.owner)) and until <= timezone.now():
            return None
        owner = of_user(token.owner)
        return replace(viewer, scopes=scopes & owner.scopes, grants=owner.grants) if owner.scopes else None
    if token.team_id:
        return replace(viewer, scopes=frozenset(token.scopes) - SCOPES_BEYOND_A_TEAM, grants=frozenset(team_grants))
    return viewer


def groups_trusted_until(user: User) -> datetime | None:
    """Returns when the person's latest single sign-on runs out, or None if their account is a local one.

    whywait learns only at a sign-in whether the identity provider has dropped a person, or one of their groups.
    """
    if not hasattr(user, "identity"):
        return None
    return (user.last_login or user.date_joined) + timedelta(hours=settings.OIDC.session_hours)


def note_use(token_ids: list[int], now: datetime) -> None:
    """Sets `last_used_at`. If the database is busy or the disk is full, it leaves that to a later request."""
    with suppress(OperationalError), write_transaction(urgent=True, timeout=NOTE_USE_TIMEOUT):
        Token.objects.filter(pk__in=token_ids).update(last_used_at=now)


def of_user(user: User | AnonymousUser) -> Viewer:
    if not user.is_active:
        return Viewer()
    if user.is_superuser:
        return Viewer(ADMIN_SCOPES, name=user.get_username())
    if (grants := grants_of(user)) is not None:
        scopes = {TokenScope.READ, *(TokenScope.LOGS for grant in grants if grant.logs)}
        return Viewer(frozenset(scopes), name=user.get_username(), grants=grants, team_member=True)
    logs = {TokenScope.LOGS} if user.has_perm("access.read_logs") else set()
    return Viewer(frozenset({TokenScope.READ, *logs}), name=user.get_username())


def grants_of(user: User | AnonymousUser) -> frozenset[NamespaceGrant] | None:
    """Returns the grants of the teams that list the person or their groups, or None if they are no team member."""
    columns = (f"user__teams__grants__{name}" for name in ("namespace", "source", "logs"))
    rows = TeamMember.objects.filter(user=user.pk).values_list("groups", *columns)
    if not rows:
        return None
    listed = {NamespaceGrant(*row[1:]) for row in rows if row[1] and GROUP_PLACEHOLDER not in row[1]}
    return frozenset(listed | grants_of_groups(rows[0][0]))


def grants_of_groups(groups: list[str]) -> set[NamespaceGrant]:
    teams = Team.objects.order_by().values_list("pk", "groups") if groups else ()
    matched = {pk: found for pk, listed in teams if (found := matched_groups(listed, groups))}
    grants: set[NamespaceGrant] = set()
    for grant in Grant.objects.filter(team__in=matched) if matched else ():
        names = [grant.namespace]
        if GROUP_PLACEHOLDER in grant.namespace:
            # Whoever can name a group must not be able to make a pattern of it.
            literal = (group for group in matched[grant.team_id] if group and "*" not in group)
            names = [grant.namespace.replace(GROUP_PLACEHOLDER, group) for group in literal]
        grants |= {NamespaceGrant(name, grant.source_id, grant.logs) for name in names}
    return grants


def record_groups(user: User, groups: Collection[str]) -> None:
    """Makes the person a team member, with the groups that the identity provider has just named."""
    names = sorted(set(groups))
    if TeamMember.objects.filter(user=user).values_list("groups", flat=True).first() != names:
        TeamMember.objects.update_or_create(user=user, defaults={"groups": names})
        live.publish(RIGHTS_TOPIC)

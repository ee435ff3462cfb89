"""Lists, makes and revokes the tokens that people make for themselves."""

from datetime import timedelta

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.shortcuts import get_object_or_404
from django.utils import timezone

from dashboard.access import rights
from dashboard.access.models import Token
from dashboard.common.viewer import TokenScope
from dashboard.ledger.transactions import write_transaction

LIFETIMES_IN_DAYS = (1, 7, 30)
MOST_TOKENS = 20


def tokens_of(owner: User) -> list[Token]:
    return list(Token.objects.filter(owner=owner).order_by("-pk"))


def create(owner: User, name: str, days: int, logs: bool) -> str:
    """Returns the new token's secret. The owner's expired tokens are deleted."""
    now, own = timezone.now(), Token.objects.filter(owner=owner)
    with write_transaction():
        User.objects.select_for_update().get(pk=owner.pk)  # A double click sends two requests at once.
        own.filter(expires_at__lte=now).delete()
        if own.filter(name=name).exists():
            raise ValidationError({"name": "You have a token of this name. Revoke it, or choose another name."})
        if own.count() >= MOST_TOKENS:
            raise ValidationError(f"You may have {MOST_TOKENS} tokens. Revoke one first.")
        scopes = [TokenScope.READ.value, *([TokenScope.LOGS.value] if logs else [])]
        return rights.mint(Token(name=name, owner=owner, scopes=scopes, expires_at=now + timedelta(days=days)))


def revoke(owner: User, pk: int) -> Token:
    token = get_object_or_404(Token, owner=owner, pk=pk)
    token.delete()
    return token

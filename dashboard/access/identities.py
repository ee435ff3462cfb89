"""Finds or makes the account of a person whom the identity provider has vouched for."""

import re
from itertools import chain, count
from typing import NamedTuple

from django.conf import settings
from django.contrib.auth.models import User

from dashboard.access import rights
from dashboard.access.models import Identity
from dashboard.common import live
from dashboard.ledger.editing import configuration_lock

LONGEST_USERNAME = 140  # This leaves room for a number within Django's 150 characters.


class Claims(NamedTuple):
    issuer: str
    subject: str
    name: str
    groups: list[str] | None  # This is None if the provider sent no such claim.


class SignOnFailed(Exception):
    """The person is shown this message, so it must hold no secret."""

    def __init__(self, message: str, status: int, detail: str = "") -> None:
        super().__init__(message)
        self.status, self.detail = status, detail


def account_for(claims: Claims) -> User:
    """Returns the person's account, with the rights that their groups give them now.

    Only the issuer and the subject find an account, because people can often choose their own name or email address.
    """
    groups = [group for group in claims.groups or () if "\0" not in group]
    # Under the lock, two first sign-ins cannot take the same name.
    with configuration_lock():
        user = User.objects.filter(identity__issuer=claims.issuer, identity__subject=claims.subject).first()
        if user is None:
            user = User.objects.create_user(unused_username(claims.name or claims.subject))
            Identity.objects.create(user=user, issuer=claims.issuer, subject=claims.subject)
        if not user.is_active:
            raise SignOnFailed("An operator has turned off your account in whywait.", 403)
        operator = bool(settings.OIDC.operator_group) and settings.OIDC.operator_group in groups
        if operator != user.is_superuser:
            user.is_staff = user.is_superuser = operator
            user.save(update_fields=["is_staff", "is_superuser"])
            live.publish(rights.RIGHTS_TOPIC)
        rights.record_groups(user, groups)
    return user


def unused_username(wanted: str) -> str:
    stem = re.sub(r"[^\w.@+-]+", "-", User.normalize_username(wanted))[:LONGEST_USERNAME] or "person"
    names = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(name for name in names if not User.objects.filter(username__iexact=name).exists())

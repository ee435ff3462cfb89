"""Encrypts stored credentials with a key derived from the secret key."""

import base64
import json
from collections.abc import Mapping

from cryptography.fernet import Fernet, InvalidToken
from django.utils.crypto import salted_hmac

from dashboard.sources.base import Refused


def cipher() -> Fernet:
    return Fernet(base64.urlsafe_b64encode(salted_hmac("whywait.vault", "", algorithm="sha256").digest()))


def encrypt(values: Mapping[str, str]) -> str:
    return cipher().encrypt(json.dumps(dict(values)).encode()).decode() if values else ""


def decrypt(sealed: str) -> dict[str, str]:
    try:
        return dict(json.loads(cipher().decrypt(sealed))) if sealed else {}
    except InvalidToken:
        raise Refused("The stored credentials were encrypted with another secret key. Enter them again.") from None

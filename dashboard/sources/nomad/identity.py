"""Checks a task's workload identity against the keys that Nomad publishes."""

import asyncio
import math
import time
from dataclasses import dataclass, field

import httpx
import jwt

from dashboard.sources.base import Locator, Refused, Settings, Unreachable
from dashboard.sources.nomad.http import connect

AUDIENCE = "whywait"
ALGORITHMS = ["RS256", "EdDSA"]  # Nomad signs with EdDSA if its root key was made before version 1.7.
CLAIMS = ("nomad_namespace", "nomad_job_id", "nomad_allocation_id")
KEY_CACHE_SECONDS = 600
FETCH_AT_MOST_EVERY = 5  # Fetches are limited because anyone can send a token that names an unknown key.
FETCH_TIMEOUT = 4
CLOCK_SKEW = 30


@dataclass
class Keyring:
    keys: dict[str | None, jwt.PyJWK] = field(default_factory=dict)
    tried_at: float = -math.inf
    fetch_error: str = ""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def key(self, settings: Settings, name: str | None) -> jwt.PyJWK:
        async with self.lock:
            if time.monotonic() - self.tried_at > (KEY_CACHE_SECONDS if name in self.keys else FETCH_AT_MOST_EVERY):
                await self.fetch(settings)
        if name in self.keys:
            return self.keys[name]
        raise Unreachable(self.fetch_error) if self.fetch_error else Refused("The token was not signed by this Nomad.")

    async def fetch(self, settings: Settings) -> None:
        """Fetches Nomad's signing keys. If Nomad does not answer, the cached keys stay in use."""
        try:
            async with asyncio.timeout(FETCH_TIMEOUT), connect(settings) as http:
                published = (await http.get("/.well-known/jwks.json")).raise_for_status().json()
            self.keys, self.fetch_error = {key.key_id: key for key in jwt.PyJWKSet.from_dict(published).keys}, ""
        except (httpx.HTTPError, TimeoutError, ValueError, AttributeError, jwt.PyJWTError) as error:
            self.fetch_error = f"Nomad's signing keys cannot be had: {type(error).__name__}."
        self.tried_at = time.monotonic()


# Each region signs with keys of its own, and one address can serve several regions.
keyrings: dict[tuple[str, str], Keyring] = {}


async def identify(settings: Settings, token: str) -> Locator:
    try:
        name = jwt.get_unverified_header(token).get("kid")
        keyring = keyrings.setdefault((settings.address, settings.options.get("region", "")), Keyring())
        key = await keyring.key(settings, name)
        claims = jwt.decode(token, key, ALGORITHMS, {"require": list(CLAIMS)}, audience=AUDIENCE, leeway=CLOCK_SKEW)
    except jwt.PyJWTError as error:
        raise Refused(f"The token is not a workload identity with the audience {AUDIENCE}: {error}.") from None
    namespace, job, allocation = (str(claims[claim]) for claim in CLAIMS)
    return Locator(namespace, job, allocation=allocation)

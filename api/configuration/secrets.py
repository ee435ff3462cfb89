"""Fills in an entry's secrets from the variables that the client sent. The server's own environment is never read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from api.configuration.document import Document, InvalidConfiguration, Path
from dashboard.client.apply import VARIABLE
from dashboard.wording import listed

LONGEST_SECRET = 100_000


@dataclass
class SecretFiller:
    document: Document
    variables: Mapping[str, str]
    kept: list[Path] = field(default_factory=list)  # The stored secret stays at each of these places.
    unset: set[str] = field(default_factory=set)

    def fill(self, given: Any, stored: Any, path: Path, may_be_literal: bool = False) -> Any:
        if isinstance(given, dict):
            earlier = stored if isinstance(stored, dict) else {}
            return {key: self.fill(value, earlier.get(key), (*path, key)) for key, value in given.items()}
        names = VARIABLE.findall(given) if isinstance(given, str) else []
        if not names and not may_be_literal:
            raise self.refusal(path, "This is a secret. Keep it in an environment variable, and write ${ITS_NAME}.")
        # CI systems give a secret that does not exist as an empty variable.
        if unset := {name for name in names if not self.variables.get(name, "").strip()}:
            if not stored:
                raise self.refusal(path, f"Set {listed(sorted(unset))} where you run whywait apply.")
            self.kept.append(path)
            self.unset |= unset
            return stored
        if sum(len(self.variables[name]) for name in names) > LONGEST_SECRET:
            raise self.refusal(path, f"A secret may have {LONGEST_SECRET:,} characters.")
        return VARIABLE.sub(lambda match: self.variables[match[1]].strip(), given) if names else given

    def refusal(self, path: Path, message: str) -> InvalidConfiguration:
        return InvalidConfiguration(self.document.mistake(path, message))

"""Copies the client's modules from the repository into the light client's package."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SHARED = ("__init__.py", "client", "site/__init__.py", "site/cli.py", "wording.py")


class CopySharedModules(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A source distribution already holds its copy.
        if not Path(self.root, "PKG-INFO").exists():
            build_data["force_include"] |= {f"../dashboard/{x}": f"whywait_client/dashboard/{x}" for x in SHARED}

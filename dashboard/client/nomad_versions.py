"""Says which of whywait's features a version of Nomad is too old for."""

import re

# Nomad 1.7 brought identities with an audience, its published signing keys, and today's paths of tasks' cgroups.
GATE_AND_BOOSTS = (1, 7)
STEERING = (1, 5)  # This brought node metadata that can be set through the API.
TOO_OLD = "is too old for whywait's gate"


def too_old(version: str) -> str:
    """Returns sentences that say what will not work, or "" if all will or the version cannot be read."""
    found = re.match(r"v?(\d{1,4})\.(\d{1,4})\b", version, re.ASCII)
    if not found or (release := (int(found[1]), int(found[2]))) >= GATE_AND_BOOSTS:
        return ""
    return (
        f"Nomad {release[0]}.{release[1]} {TOO_OLD} and for start-up CPU boosts, which need 1.7. "
        "On a node that runs it, no limit holds work and boosts may do nothing."
    ) + (" Steering needs 1.5." if release < STEERING else "")

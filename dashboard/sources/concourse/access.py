"""Checks what the signed-in user may see. To a user without teams Concourse looks like an idle cluster."""

import re
from collections.abc import Collection

from dashboard.sources.base import Refused
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.api import ConcourseApi
from dashboard.wording import clipped, listed

OLDEST = (7, 11)


async def read_user(api: ConcourseApi) -> wire.User:
    user = await api.get("user", wire.User)
    if not (user.teams or user.is_admin):
        raise Refused(
            f"The user {api.username} has no role on any team, so Concourse hides its builds. Make it a viewer of each "
            "team. For main, use --main-team-config: each start of the web node undoes `fly set-team` there."
        )
    return user


def release(info: wire.Info) -> tuple[int, ...]:
    """Returns Concourse's major and minor version."""
    return tuple(map(int, re.findall(r"[0-9]{1,9}", info.version)[:2]))


def describe_access(info: wire.Info, user: wire.User, lost: Collection[str] = ()) -> str:
    """Describes the Concourse version and the teams in view, for the source's status line."""
    visibility = "as an admin, who sees every team" if user.is_admin else f"seeing {teams(user.teams or {})}"
    text = f"Concourse {clipped(info.version, 40)}, {visibility}."
    if lost:
        text += f" It can no longer see {teams(lost)}, whose builds are left out."
    if (0, 0) < release(info) < OLDEST:
        text += " Versions before 7.11 are not supported, and some waits may be missed."
    return text


def teams(names: Collection[str]) -> str:
    return f"team{'s' if len(names) > 1 else ''} {listed(sorted(names), 12)}"

"""Changes teams. Each change tells the open pages, so that one whose reader has lost a grant gets no more updates."""

from collections.abc import Sequence

from django.contrib.auth.models import User
from django.db.models import prefetch_related_objects

from dashboard.access.models import Grant, Team
from dashboard.access.rights import RIGHTS_TOPIC
from dashboard.common import live
from dashboard.ledger.transactions import write_transaction


def save_team(team: Team, grants: Sequence[Grant] | None, members: Sequence[User] | None) -> None:
    """Saves a team and leaves it with its grants and members loaded. For None, it keeps those that it has."""
    is_new = team.pk is None
    with write_transaction():
        team.save()
        if grants is not None:
            if not is_new:
                Grant.objects.filter(team=team).delete()
            for grant in grants:
                grant.team = team
            Grant.objects.bulk_create(grants)
        if members is not None and set(members) != set(() if is_new else team.members.all()):
            team.members.set(members)
        live.publish(RIGHTS_TOPIC)
    team.refresh_from_db()
    prefetch_related_objects([team], "grants__source", "members")


def delete_team(team: Team) -> None:
    """Deletes a team together with its tokens and webhooks."""
    team.delete()
    live.publish(RIGHTS_TOPIC)

"""Serves teams and their grants."""

from typing import Any

from django.contrib.auth.models import User
from django.db import IntegrityError
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.routers import SimpleRouter

from api.common.authentication import viewer_of
from api.common.base import StrictSerializer, with_changes
from api.common.relations import SourceName
from api.common.viewsets import EditableResource
from dashboard.access import queries, teams
from dashboard.access.models import LONGEST_NAME, MOST_GRANTS, Grant, Team, are_group_names
from dashboard.wording import listed

MOST_MEMBERS = 10_000


class GrantOfTeamSerializer(StrictSerializer[Grant]):
    source = SourceName(required=False, allow_null=True)  # type: ignore[assignment]

    class Meta:
        model = Grant
        fields = ["namespace", "source", "logs"]

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        # A PATCH makes every field optional, but it replaces the grants whole.
        if "namespace" not in attrs:
            raise serializers.ValidationError({"namespace": "This field is required."})
        return attrs


@extend_schema_field({"type": "array", "items": {"type": "string"}, "description": "User names."})
class UserNames(serializers.ListField):
    child = serializers.CharField(max_length=150)

    def to_internal_value(self, data: Any) -> list[User]:
        names = super().to_internal_value(data)
        if len(names) > MOST_MEMBERS:
            raise serializers.ValidationError(f"A team has at most {MOST_MEMBERS:,} members.")
        people = queries.people_named(viewer_of(self.context["request"]), names)
        if unknown := set(names) - {person.username for person in people}:
            raise serializers.ValidationError(f"There is nobody named {listed(sorted(unknown), joint='or')}.")
        return people

    def to_representation(self, data: Any) -> list[str]:
        return sorted(person.username for person in data.get_queryset())


class TeamSerializer(StrictSerializer[Team]):
    name = serializers.CharField(max_length=100)
    grants = GrantOfTeamSerializer(many=True, required=False, max_length=MOST_GRANTS)  # type: ignore[call-arg]
    groups = serializers.ListField(
        child=serializers.CharField(max_length=LONGEST_NAME),
        validators=[are_group_names],
        required=False,
        help_text="The identity provider's groups whose people are in this team.",
    )
    members = UserNames(required=False)

    class Meta:
        model = Team
        fields = ["id", "name", "grants", "groups", "members"]


class Teams(EditableResource):
    """A team is granted namespaces. Its members and its tokens see only the work in those."""

    per_source = False
    list_query = staticmethod(queries.list_teams)
    get_query = staticmethod(queries.get_team)
    serializer_class = TeamSerializer

    def store(self, instance: Team | None, changes: dict[str, Any]) -> Team:
        grants, members = changes.pop("grants", None), changes.pop("members", None)
        team = with_changes(instance or Team(), changes)
        try:
            teams.save_team(team, None if grants is None else [Grant(**grant) for grant in grants], members)
        except IntegrityError:
            raise serializers.ValidationError({"name": [f"There is already a team named {team.name}."]}) from None
        return team

    def remove(self, instance: Team) -> None:
        teams.delete_team(instance)


router = SimpleRouter()
router.register("teams", Teams, basename="teams")
urlpatterns = router.urls

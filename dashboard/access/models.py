"""Stores teams, what they are granted, who is in them, and API tokens."""

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import models

from dashboard.common import patterns
from dashboard.common.viewer import TokenScope
from dashboard.ledger.models import Source

GROUP_PLACEHOLDER = "{group}"
SCOPES_BEYOND_A_TEAM = frozenset({TokenScope.ADMIN, TokenScope.INGEST})
LONGEST_NAME = 500
MOST_GROUPS = MOST_GRANTS = 500


def are_group_names(groups: object) -> None:
    if not isinstance(groups, list) or not all(isinstance(g, str) and 0 < len(g) <= LONGEST_NAME for g in groups):
        raise ValidationError(f"Give a list of names, each of 1 to {LONGEST_NAME} characters.")
    if len(groups) > MOST_GROUPS:
        raise ValidationError(f"A team has at most {MOST_GROUPS} groups.")
    if any(group.count("*") > 1 for group in groups):
        raise ValidationError("A group's name may have one * at most.")


class Team(models.Model):
    name = models.CharField(max_length=100, unique=True)
    groups = models.JSONField(default=list, blank=True, validators=[are_group_names])
    members = models.ManyToManyField(User, related_name="teams", blank=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


def matched_groups(team_groups: list[str], own_groups: list[str]) -> set[str]:
    """Returns those of a person's groups that a team lists. For a pattern, it returns the text that its `*` matched."""
    found = set(team_groups) & set(own_groups)
    for pattern in team_groups:
        prefix, star, suffix = pattern.partition("*")
        if star:
            found |= {g.removeprefix(prefix).removesuffix(suffix) for g in own_groups if patterns.matches(pattern, g)}
    return found


class Grant(models.Model):
    team = models.ForeignKey(Team, models.CASCADE, related_name="grants")
    namespace = models.CharField(
        max_length=LONGEST_NAME,
        help_text="A namespace, or a Concourse team. * matches any text. {group} stands for the person's group.",
    )
    source = models.ForeignKey(
        Source, models.CASCADE, related_name="+", null=True, blank=True, help_text="Leave empty for every source."
    )
    logs = models.BooleanField(default=False, help_text="Also the kept logs of failures, which may hold secrets.")

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return self.namespace + (f" in {self.source}" if self.source else "") + (" with logs" if self.logs else "")


class TeamMember(models.Model):
    """Gives a person the role "Team member". Unless they are also an operator, they see only their teams' work."""

    user = models.OneToOneField(User, models.CASCADE, related_name="team_member")
    groups = models.JSONField(default=list)  # The identity provider named these at the person's latest sign-in.

    def __str__(self) -> str:
        return str(self.user)


class Identity(models.Model):
    """Ties an account to the person whom an OpenID Connect provider knows by this subject."""

    user = models.OneToOneField(User, models.CASCADE, related_name="identity")
    issuer = models.TextField()
    subject = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["issuer", "subject"], name="identity_subject")]

    def __str__(self) -> str:
        return f"{self.subject} at {self.issuer}"


class Token(models.Model):
    name = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    scopes = models.JSONField(default=list)
    source = models.ForeignKey(
        Source, models.CASCADE, null=True, blank=True, help_text="It then reads and writes only this source."
    )
    team = models.ForeignKey(
        Team, models.CASCADE, null=True, blank=True, help_text="It then sees only what this team is granted."
    )
    # A personal token never has more rights than its owner has at the time of a request.
    owner = models.ForeignKey(User, models.CASCADE, related_name="tokens", null=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    last_used_at = models.DateTimeField(null=True, editable=False)

    class Meta:
        permissions = [("read_logs", "Can read the kept logs of failures")]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if self.team_id and (refused := sorted(SCOPES_BEYOND_A_TEAM.intersection(self.scopes))):
            raise ValidationError(
                {"team": f"A team's token cannot have the {refused[0]} scope, which covers all work."}
            )


class SentForm(models.Model):
    """Remembers that a page's form was sent, by keyed digests, and where that led."""

    page = models.CharField(max_length=64)
    values = models.CharField(max_length=64)
    sent_at = models.DateTimeField(auto_now_add=True)
    status = models.PositiveSmallIntegerField(null=True)
    location = models.TextField(blank=True)  # This is empty while the form is being carried out.

    class Meta:
        constraints = [models.UniqueConstraint(fields=["page", "values"], name="sent_form")]

    def __str__(self) -> str:
        return self.page

"""Records in the admin's history what `whywait apply` changes, and keeps the history of deleted people."""

from django.contrib.admin.models import ADDITION, CHANGE, DELETION, LogEntry
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import AnonymousUser, User
from django.contrib.contenttypes.models import ContentType
from django.db.models import Model, Q

ACTIONS = {"add": (ADDITION, "Added"), "change": (CHANGE, "Changed"), "remove": (DELETION, "Removed")}
# Django's history needs a user, so a token or a deleted person gets one that cannot sign in.
# No person's name can have a space.
STAND_INS = Q(is_active=False) & (Q(username__startswith="token ") | Q(username__endswith=" (deleted)"))


def stand_in(name: str) -> User:
    return User.objects.get_or_create(username=name, defaults={"is_active": False, "password": make_password(None)})[0]


def keep_changes_of(person: User) -> None:
    """Moves a person's entries to a stand-in, since deleting the person would delete them."""
    if (entries := LogEntry.objects.filter(user=person)).exists():
        entries.update(user=stand_in(f"{person.username[:140]} (deleted)"))


class ApplyLog:
    """Collects the entries and writes them together, because the gate may be waiting for the lock."""

    def __init__(self, user: User | AnonymousUser, author: str) -> None:
        self.user, self.author = user, author
        self.entries: list[LogEntry] = []

    def add(self, changed: Model, action: str, details: list[str]) -> None:
        flag, verb = ACTIONS[action]
        entry = LogEntry(
            content_type=ContentType.objects.get_for_model(changed),
            object_id=str(changed.pk),
            object_repr=str(changed)[:200],
            action_flag=flag,
            change_message=f"{verb} with whywait apply{': ' if details else ''}{'; '.join(details)}",
        )
        self.entries.append(entry)

    def save(self) -> None:
        if not self.entries:
            return
        user = self.user if isinstance(self.user, User) else stand_in(self.author[:150])
        for entry in self.entries:
            entry.user = user
        LogEntry.objects.bulk_create(self.entries)

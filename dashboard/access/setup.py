"""Signs and checks the link that creates the first local operator. It stops working as soon as there is one."""

from django.contrib.auth.models import Permission, User
from django.core import signing
from django.db import transaction
from django.db.models import QuerySet

SALT = "whywait.setup"
VALID_FOR = 24 * 3600


def local_operators() -> QuerySet[User]:
    """Selects the operators who can sign in while the identity provider is down."""
    return User.objects.filter(is_superuser=True, is_active=True, identity=None)


def has_operator() -> bool:
    return local_operators().exists()


def new_key() -> str:
    return signing.dumps("setup", salt=SALT)


def is_open(key: str) -> bool:
    try:
        signing.loads(key, salt=SALT, max_age=VALID_FOR)
    except signing.BadSignature:
        return False
    return not has_operator()


@transaction.atomic
def make_first(user: User) -> bool:
    # Any row that always exists will do as a lock, so that two uses of the link cannot both win.
    Permission.objects.select_for_update().get(codename="read_logs")
    if has_operator():
        return False
    user.is_staff = user.is_superuser = True
    user.save()
    return True

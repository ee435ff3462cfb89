import pytest
from django.contrib.auth.models import User

from dashboard.access import rights
from dashboard.access.models import Team, Token
from dashboard.common.viewer import NamespaceGrant, Viewer
from dashboard.ledger.models import NodeRecord, Source, WorkRecord


def team(name, *grants, groups=()):
    made = Team.objects.create(name=name, groups=list(groups))
    for grant in grants:
        made.grants.create(**grant)
    return made


@pytest.fixture
def ann(db):
    user = User.objects.create_user("ann")
    rights.record_groups(user, [])
    return user


def test_a_member_has_the_grants_of_their_teams_and_of_their_groups(ann, source):
    assert rights.of_user(ann).grants == frozenset()
    team("shop", {"namespace": "shop-*", "logs": True}).members.add(ann)
    team("data", {"namespace": "data", "source": source}, groups=["analysts"])
    team("bank", {"namespace": "bank"}, groups=["bankers"])
    rights.record_groups(ann, ["analysts", "Bankers"])
    viewer = rights.of_user(ann)
    assert viewer.grants == {("shop-*", None, True), ("data", source.pk, False)}
    assert (viewer.logs, viewer.for_logs().grants) == (False, {("shop-*", None, True)})


def test_a_group_is_granted_the_namespace_of_its_name_and_never_a_pattern(ann):
    everyone = team("by group", {"namespace": "{group}"}, groups=["ns-*"])
    rights.record_groups(ann, ["ns-shop", "ns-data", "ns-*", "ns-b*", "ns-", "bank"])
    assert {grant.namespace for grant in rights.of_user(ann).grants} == {"shop", "data"}
    assert rights.of_token(rights.mint(Token(scopes=["read"], team=everyone))).grants == frozenset()


def test_the_released_roles_see_everything_even_in_a_team(db):
    people = User.objects.create_user("viewer"), User.objects.create_superuser("operator")
    team("shop", {"namespace": "shop"}).members.add(*people)
    assert [rights.of_user(person).restricted for person in people] == [False, False]


def test_a_teams_token_is_checked_in_one_query_and_needs_the_scope_and_the_grant_for_logs(
    db, django_assert_num_queries
):
    shop = team("shop", {"namespace": "shop", "logs": True}, {"namespace": "data"})
    secrets = [rights.mint(Token(scopes=scopes, team=shop)) for scopes in (["read"], ["read", "logs"], ["admin"])]
    rights.of_tokens(secrets)
    with django_assert_num_queries(1):
        plain, with_logs, admin = map(rights.of_tokens(secrets).get, secrets)
    assert [viewer.for_logs().sees(1, name) for viewer in (plain, with_logs) for name in ("shop", "data")] == [
        *(False, False),
        *(True, False),
    ]
    assert not admin.operator
    shop.grants.all().delete()
    assert rights.of_token(secrets[0]).grants == frozenset()
    shop.delete()
    assert rights.of_tokens(secrets) == {}


def test_a_personal_token_has_no_more_than_its_owner_has_now(ann):
    secret = rights.mint(Token(scopes=["read", "logs"], owner=ann))
    team("shop", {"namespace": "shop"}).members.add(ann)
    assert rights.of_token(secret) == Viewer(frozenset({"read"}), grants=frozenset({NamespaceGrant("shop")}))
    User.objects.update(is_active=False)
    assert rights.of_token(secret) is None


@pytest.mark.parametrize("names", [[], ["shop"], ["s*", "data"], ["*"], ["Shop"]])
@pytest.mark.parametrize("bound", [False, True])
def test_a_query_selects_exactly_the_work_that_the_viewer_sees(source, names, bound):
    sources = source, Source.objects.create(name="other", kind="pushed")
    works = WorkRecord.objects.bulk_create(
        WorkRecord(source=one, digest=n, namespace=name, seen_at=0)
        for one in sources
        for n, name in enumerate(["shop", "shop-dev", "data", ""])
    )
    viewer = Viewer(grants=frozenset(NamespaceGrant(name, source.pk if bound else None) for name in names))
    seen = {work for work in works if viewer.sees(work.source_id, work.namespace)}
    assert set(viewer.visible(WorkRecord.objects.all())) == seen
    assert len(seen) == {"": 0, "shop": 1, "s*data": 3, "*": 4, "Shop": 0}["".join(names)] * (1 if bound else 2)


def test_rows_without_a_namespace_are_hidden_unless_they_are_read_as_shared(source):
    NodeRecord.objects.create(source=source, key="n", name="n")
    viewer = Viewer(grants=frozenset({NamespaceGrant("shop")}))
    assert (len(viewer.visible(NodeRecord.objects.all())), len(viewer.shared(NodeRecord.objects.all()))) == (0, 1)

"""Single sign-on against a real provider: once in Chromium, and its details with Django's test client."""

from datetime import timedelta
from html import unescape

import pytest
import time_machine
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.test import Client
from django.utils import timezone
from playwright.sync_api import expect

from dashboard.access import identities, personal_tokens, rights, setup
from dashboard.access.models import Identity, Team
from dashboard.site import environment
from tests.support.browser import new_context
from tests.support.identity_provider import CLIENT_ID, CLIENT_SECRET, IdentityProvider
from tests.support.product import PASSWORD
from tests.support.programs import free_port

pytestmark = pytest.mark.xdist_group("sign_on")


@pytest.fixture(scope="module")
def running_provider(tmp_path_factory):
    provider = IdentityProvider(tmp_path_factory.mktemp("provider"), "http://testserver/login/sso/callback/")
    yield provider
    provider.close()


@pytest.fixture
def provider(running_provider, settings, db):
    settings.OIDC = environment.SingleSignOn(running_provider.issuer, CLIENT_ID, CLIENT_SECRET, operator_group="ops")
    Team.objects.create(name="Shop", groups=["shop"]).grants.create(namespace="shop")
    return running_provider


def callback_url(client, provider, subject="s1", next_path="/", **claims):
    provider.set_accounts(**{subject: claims})
    return provider.visit(client.get("/login/sso/", {"next": next_path}).url, subject)


def sign_on(provider, client=None, **options):
    client = client or Client()
    return client.get(callback_url(client, provider, **options), follow=True)


def rights_of(subject):
    viewer = rights.of_user(User.objects.get(identity__subject=subject))
    return "operator" if viewer.operator else sorted(grant.namespace for grant in viewer.grants)


def test_groups_decide_teams_and_operators_at_each_sign_in(provider):
    for groups, expected in ((["ops"], "operator"), (["shop", "x"], ["shop"]), ([], []), ("shop", ["shop"])):
        sign_on(provider, groups=groups, preferred_username=f"ann {len(groups)}")
        assert rights_of("s1") == expected
    assert [(user.username, user.is_staff) for user in User.objects.all()] == [("ann-1", False)]


def test_a_name_or_an_email_address_never_finds_an_account(provider, settings):
    local = User.objects.create_superuser("root", "root@example.com", PASSWORD)
    for subject in ("s1", "root"):
        sign_on(provider, subject=subject, preferred_username="Root", email=local.email, groups=[])
    elsewhere = identities.account_for(identities.Claims("https://other.example.com", "s1", "root", []))
    assert [user.username for user in User.objects.order_by("pk")] == ["root", "Root-2", "Root-3", elsewhere.username]
    assert list(User.objects.filter(is_superuser=True)) == [local]
    assert Client().post("/login/", {"username": "root", "password": PASSWORD}).status_code == 302


def test_a_session_ends_at_its_greatest_age_however_much_it_is_used(provider, client):
    sign_on(provider, client, groups=["shop"])
    began = timezone.now()
    for hours, status in ((11.9, 200), (12.1, 302)):
        with time_machine.travel(began + timedelta(hours=hours)):
            assert client.get("/tokens/").status_code == status  # This page writes to the session.


@pytest.mark.parametrize("group", ["shop", "ops"])
def test_a_personal_token_outlasts_no_session_and_works_again_after_a_sign_in(provider, client, group):
    assert "your tokens pause at" in sign_on(provider, client, groups=[group], next_path="/tokens/").text
    secret = personal_tokens.create(User.objects.get(), "laptop", 30, logs=False)
    script, began = Client(headers={"Authorization": f"Bearer {secret}"}), timezone.now()
    with time_machine.travel(began + timedelta(hours=11.9)):
        assert script.get("/api/v1/waits/").status_code == 200
    with time_machine.travel(began + timedelta(hours=12.1)):
        refusal = script.get("/api/v1/waits/")
        assert (refusal.status_code, "sign in to whywait again" in refusal.text) == (401, True)
        Client().force_login(User.objects.get())
        assert script.get("/api/v1/waits/").status_code == 200


def test_a_missing_groups_claim_is_named_and_takes_rights_away(provider, settings):
    sign_on(provider, groups=["ops"])
    assert "sent no “groups” claim" in sign_on(provider).text
    assert rights_of("s1") == []
    settings.OIDC = settings.OIDC._replace(groups_claim="realm.roles")
    assert "sent no" not in sign_on(provider, realm={"roles": ["shop"]}).text
    assert rights_of("s1") == ["shop"]


def test_each_failure_has_its_own_message_and_signs_nobody_in(provider, settings, client):
    def message(reply, status):
        assert (reply.status_code, "_auth_user_id" in client.session) == (status, False)
        assert CLIENT_SECRET not in unescape(reply.text)
        return reply.text

    working, url = settings.OIDC, callback_url(client, provider)
    assert "another browser" in message(Client().get(url), 400)
    assert "Phone" not in message(client.get("/login/sso/callback/?error=x&error_description=Phone+us"), 400)
    settings.OIDC = working._replace(client_secret="wrong")
    assert "WHYWAIT_OIDC_CLIENT_SECRET" in message(client.get(url), 502)
    for issuer, expected in (
        (f"http://127.0.0.1:{free_port()}", "cannot be reached"),
        (f"{provider.issuer}/realms/wrong", "404 Client Error"),
        (provider.issuer.replace("127.0.0.1", "localhost"), "WHYWAIT_OIDC_ISSUER"),
    ):
        settings.OIDC = working._replace(issuer=issuer)
        assert expected in message(client.get("/login/sso/"), 502)
    settings.OIDC = working._replace(issuer=f"{provider.issuer}/")
    sign_on(provider, groups=["ops"])
    User.objects.update(is_active=False)
    assert "turned off your account" in message(sign_on(provider, client, groups=["ops"]), 403)


def test_a_callback_works_once_and_leads_only_to_this_site(provider, client):
    for asked, expected in (
        ("/nodes/?pool=a", "/nodes/?pool=a"),
        ("//example.com/", "/"),
        ("https://example.com", "/"),
    ):
        url = callback_url(client, provider, next_path=asked, groups=[])
        assert client.get(url).url == expected
        assert client.get(url).status_code == 400


def test_the_admin_keeps_a_local_way_in_and_cannot_give_a_signed_on_person_a_password(provider, client):
    sign_on(provider, client, groups=["ops"])
    assert not setup.has_operator()
    person, local = Identity.objects.get().user, User.objects.create_superuser("root")
    assert client.post(f"/admin/auth/user/{local.pk}/delete/", {"post": "yes"}).status_code == 403
    demoted = client.post(f"/admin/auth/user/{local.pk}/change/", {"username": "root", "role": "Viewer"})
    assert "only operator" in demoted.text
    assert client.get(f"/admin/auth/user/{person.pk}/password/").status_code == 403
    edited = client.post(
        f"/admin/auth/user/{person.pk}/change/", {"username": "ann", "role": "Viewer", "is_active": "on"}
    )
    assert (edited.status_code, rights_of("s1")) == (302, "operator")
    sign_on(provider, groups=[])
    assert rights_of("s1") == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("ISSUER", ""), ("ISSUER", "http://sso.example.com"), ("CLIENT_SECRET", ""), ("SESSION_HOURS", "nan")],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    for variable, text in {
        "ISSUER": "https://sso.example.com",
        "CLIENT_ID": "a",
        "CLIENT_SECRET": "b",
        name: value,
    }.items():
        monkeypatch.setenv(f"WHYWAIT_OIDC_{variable}", text)
    with pytest.raises(ImproperlyConfigured, match=f"WHYWAIT_OIDC_{name}"):
        environment.single_sign_on()


@pytest.mark.one_database
def test_a_person_signs_on_in_a_browser_and_makes_a_token(product, browser, tmp_path, request):
    provider = IdentityProvider(tmp_path, f"{product.url}/login/sso/callback/")
    request.addfinalizer(provider.close)
    provider.set_accounts(s1={"preferred_username": "ann", "groups": ["shop"]})
    settings = {"ISSUER": provider.issuer, "CLIENT_ID": CLIENT_ID, "CLIENT_SECRET": CLIENT_SECRET}
    product.start(role="web", **{f"WHYWAIT_OIDC_{name}": value for name, value in settings.items()})
    assert f"{product.url}/login/sso/callback/" in product.log.read_text()
    teams = b"teams: [{name: Shop, groups: [shop], grants: [{namespace: shop}]}]"
    product.run("apply", "-", input=teams, WHYWAIT_TOKEN=product.token("admin"))

    page = new_context(browser).new_page()

    def reach_consent():
        page.get_by_role("link", name="Use single sign-on").click()
        page.wait_for_url(f"{provider.issuer}/**")

    page.goto(f"{product.url}/tokens/")
    reach_consent()
    page.fill("[name=login]", "s1")
    page.fill("[name=password]", "any")
    page.get_by_role("button", name="Sign-in").click()
    page.get_by_role("button", name="Continue").wait_for()
    page.get_by_role("link", name="Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("Consent was refused")

    page.goto(f"{product.url}/tokens/")
    reach_consent()
    page.get_by_role("button", name="Continue").click()
    page.get_by_label("Name").fill("laptop")
    page.get_by_role("button", name="Make token").click()
    own = product.client(page.locator("#secret").input_value())
    assert own.get("waits/").status_code == 200
    page.reload()
    expect(page.locator("#secret")).to_have_count(0)
    expect(page.get_by_role("button", name="Revoke")).to_have_count(1)
    page.get_by_role("button", name="Revoke laptop").click()
    expect(page.get_by_text("You have no tokens")).to_be_visible()
    assert own.get("waits/").status_code == 401

    provider.set_accounts(s1={"groups": []})
    page.context.clear_cookies(name="whywait_session")
    page.goto(product.url)
    page.get_by_role("link", name="Use single sign-on").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("team")

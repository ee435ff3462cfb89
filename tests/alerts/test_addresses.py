"""Nothing here opens a socket: the resolver and the transport are both replaced."""

import asyncio
import socket
import time
from ipaddress import ip_address, ip_network

import httpx
import pytest
from django.core.exceptions import ValidationError

from dashboard.alerts import addresses, sending
from dashboard.alerts.models import Delivery, Webhook

PUBLIC = "93.184.216.34"
PRIVATE = [
    *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "192.0.0.192"),
    *("2130706433", "0x7f.1", "127.1", "017700000001", "127.0.0.1.", "localhost", "LOCALHOST.", "a.localhost"),
    *("[::1]", "[::]", "[fd00::1]", "[fec0::1]", "[::ffff:10.0.0.1]", "[::10.0.0.1]", "[64:ff9b::a00:1]"),
    *("[2002:a00:1::]", "[2606:4700::5efe:a00:1]", f"{PUBLIC}@10.0.0.1"),
]
LINK_LOCAL = [
    *("169.254.1.1", "2851995905", "0xa9fe0101", "[fe80::1]", "[fe80::1%25eth0]", "[::ffff:169.254.1.1]"),
    *("[::169.254.1.1]", "[64:ff9b::a9fe:101]", "[64:ff9b:1::a9fe:101]", "[2002:a9fe:101::]", "[2001::5601:fefe]"),
]


@pytest.fixture(autouse=True)
def requests(monkeypatch):
    made = []

    def handle(request):
        made.append(request)
        return httpx.Response(200, stream=httpx.ByteStream(b""))

    monkeypatch.setattr(httpx, "AsyncHTTPTransport", lambda **_: httpx.MockTransport(handle))
    return made


@pytest.fixture(autouse=True)
def dns(monkeypatch):
    """Each look-up of a name takes the next list of addresses."""
    answers, system = [], socket.getaddrinfo

    def look_up(host, port, flags=0, **options):
        if flags & socket.AI_NUMERICHOST:
            return system(host, port, flags=flags, **options)
        if not answers:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(0, 0, 0, "", (address, 0)) for address in answers.pop(0)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return answers


def send(url):
    webhook = Webhook(url=url)
    webhook.new_secret()
    return asyncio.run(sending.send(Delivery(webhook=webhook, body="{}", claimed_until=time.time() + 60)))


def assert_refused(host, words, requests):
    with pytest.raises(ValidationError, match=words):
        addresses.valid_url(f"http://{host}/")
    assert "WHYWAIT_WEBHOOK_ALLOW" in send(f"http://{host}/").error
    assert requests == []


@pytest.mark.parametrize("host", PRIVATE)
def test_a_private_address_is_refused_when_saved_and_when_sent(host, requests):
    assert_refused(host, "add its network to WHYWAIT_WEBHOOK_ALLOW", requests)


@pytest.mark.parametrize("host", LINK_LOCAL)
def test_link_local_is_refused_whatever_is_allowed(host, requests, settings):
    settings.WEBHOOK_ALLOW = [ip_network("0.0.0.0/0"), ip_network("::/0")]
    assert_refused(host, "link-local", requests)


def test_the_setting_opens_only_its_networks(settings):
    settings.WEBHOOK_ALLOW = [ip_network("10.1.0.0/16")]
    given = ["10.1.2.3", "::ffff:10.1.2.3", PUBLIC, f"64:ff9b::{PUBLIC}", "2606:4700::1", "10.2.0.1", "127.0.0.1"]
    assert [not addresses.objection(ip_address(address)) for address in given] == [True] * 5 + [False] * 2


def test_the_checked_address_is_the_one_connected_to(dns, requests):
    dns += [["10.0.0.1", "fe80::1%1", PUBLIC], ["10.0.0.1"]]
    assert send("https://hooks.example:8443/a?b=c").accepted
    [request] = requests
    assert request.url == f"https://{PUBLIC}:8443/a?b=c"
    assert (request.headers["Host"], request.extensions["sni_hostname"]) == ("hooks.example:8443", "hooks.example")
    assert "WHYWAIT_WEBHOOK_ALLOW" in send("https://hooks.example:8443/a?b=c").error
    assert len(requests) == 1


def test_a_name_that_does_not_resolve_says_so():
    assert send("https://hooks.example/").error == "Cannot look up hooks.example: Name or service not known."


@pytest.mark.parametrize(
    "url",
    ["hooks.example", "ftp://a.example", "http://", "http://a b/", "http://a:99999", "http://[::1", "http://xn--/"],
)
def test_an_unusable_url_is_refused(url):
    with pytest.raises(ValidationError):
        addresses.valid_url(url)

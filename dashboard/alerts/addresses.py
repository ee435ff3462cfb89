"""Decides which addresses a webhook may reach, so that its URL cannot be used to probe a private network."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx
from django.conf import settings
from django.core.exceptions import ValidationError

Address = IPv4Address | IPv6Address
LONGEST_URL = 2000
NAT64 = ip_network("64:ff9b::/96")
# These IPv6 ranges also end in an IPv4 address. They are the compatible, translated and local NAT64 forms.
EMBEDS_IPV4 = [ip_network("::/96"), ip_network("::ffff:0:0:0/96"), ip_network("64:ff9b:1::/48")]
ISATAP = (b"\0\0\x5e\xfe", b"\2\0\x5e\xfe")
# Python counts these as global, or did before 3.11.10.
NOT_PUBLIC = [ip_network("192.0.0.0/24"), ip_network("fec0::/10")]


class ForbiddenAddress(Exception):
    pass


def destinations(address: Address) -> list[Address]:
    """Returns every address at which a packet for this one may end up, since IPv6 can wrap IPv4."""
    if isinstance(address, IPv4Address) or address.is_loopback or address.is_unspecified:
        return [address]
    tail = IPv4Address(address.packed[12:])
    if address.ipv4_mapped or address in NAT64:
        return [tail]
    carries = any(address in network for network in EMBEDS_IPV4) or address.packed[8:12] in ISATAP
    inner = [tail if carries else None, address.sixtofour, *(address.teredo or ())]
    return [address, *filter(None, inner)]


def is_public(address: Address) -> bool:
    special = address.is_multicast or address.is_reserved or any(address in network for network in NOT_PUBLIC)
    return address.is_global and not special


def objection(address: Address) -> str:
    """Returns the reason why webhooks may not reach the address, or an empty string if they may."""
    ends = destinations(address)
    if any(end.is_link_local for end in ends):
        return f"{address} is link-local, which webhooks never reach, whatever WHYWAIT_WEBHOOK_ALLOW says."
    for end in ends:
        if not is_public(end) and not any(end in network for network in settings.WEBHOOK_ALLOW):
            return f"{end} is not a public address. To let webhooks reach it, add its network to WHYWAIT_WEBHOOK_ALLOW."
    return ""


def permitted(addresses: list[Address]) -> list[Address]:
    """Returns those of a host's addresses that webhooks may reach, or raises ForbiddenAddress if there is none."""
    if usable := [address for address in addresses if not objection(address)]:
        return usable
    raise ForbiddenAddress(objection(addresses[0]))


def resolve(host: bytes, flags: int = 0) -> list[Address]:
    answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags)
    return list(dict.fromkeys(ip_address(answer[4][0]) for answer in answers))


def literal(host: bytes) -> list[Address]:
    """Returns the addresses that a host stands for without DNS.

    The system's parser is used, because it knows odd spellings such as `0x7f.1`.
    """
    host = host.rstrip(b".").partition(b"%")[0]
    if host == b"localhost" or host.endswith(b".localhost"):
        return [ip_address("127.0.0.1"), ip_address("::1")]
    try:
        return resolve(host, socket.AI_NUMERICHOST)
    except socket.gaierror:
        return []


def valid_url(text: str) -> None:
    """Validates a webhook's URL without asking DNS. What a name resolves to is checked at each delivery."""
    try:
        url = httpx.URL(text)
        host = url.host
    except (httpx.InvalidURL, UnicodeError) as error:
        raise ValidationError(f"This is not a usable URL: {error}.") from None
    if url.scheme not in ("http", "https") or not host or any(map(str.isspace, text)):
        raise ValidationError("Give a URL that begins http:// or https://, names a host and has no spaces.")
    if url.port is not None and not 0 < url.port < 65536:
        raise ValidationError("The port must be from 1 to 65535.")
    try:
        if addresses := literal(url.raw_host):
            permitted(addresses)
    except ForbiddenAddress as error:
        raise ValidationError(str(error)) from None

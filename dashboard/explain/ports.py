"""Works out on which of a node's addresses a port is still to be had."""

from collections.abc import Collection, Iterable

from dashboard.explain import rules
from dashboard.facts import Port, Shape

PortRanges = tuple[tuple[int, int], ...]


def addresses_on(network: str, shape: Shape) -> tuple[str, ...]:
    return shape.addresses.get(rules.resolve(network, shape.attributes) or "", ())


def reservations(network: str, shape: Shape) -> tuple[PortRanges, ...]:
    """Returns the ports that a node reserves for itself, for each of its addresses on a host network."""
    if not shape.reserved_on_address:
        return (shape.reserved_ports,)
    addresses = addresses_on(network, shape) or ("",)
    return tuple(shape.reserved_ports + shape.reserved_on_address.get(address, ()) for address in addresses)


def is_reserved(number: int, by_address: Iterable[PortRanges]) -> bool:
    return all(any(low <= number <= high for low, high in ranges) for ranges in by_address)


def unreserved_addresses(port: Port, shape: Shape) -> Collection[str]:
    addresses = addresses_on(port.network, shape)
    if reserved := shape.reserved_on_address:
        return [address for address in addresses if not is_reserved(port.number, [reserved.get(address, ())])]
    return addresses

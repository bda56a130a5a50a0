"""Resolves host names, and decides which addresses web_fetch may connect to without approval."""

import ipaddress
import socket
from fnmatch import fnmatchcase

type IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

# The last four bytes of a NAT64 or IPv4-compatible address are an IPv4 address.
_IPV4_EMBEDDING_NETWORKS = (ipaddress.ip_network("64:ff9b::/96"), ipaddress.ip_network("::/96"))


def resolve_host(host: str) -> list[IpAddress]:
    """Return the addresses of `host`, or [] if it is unknown. IPv4 comes first, because more networks route it."""
    try:
        address_infos = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        return []
    addresses = dict.fromkeys(ipaddress.ip_address(socket_address[0]) for *_, socket_address in address_infos)
    return sorted(addresses, key=lambda address: address.version)


def is_public_address(address: IpAddress) -> bool:
    """Return whether `address`, or the IPv4 address embedded in it, is a globally routable unicast address."""
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _IPV4_EMBEDDING_NETWORKS):
            return is_public_address(ipaddress.IPv4Address(address.packed[-4:]))
        if embedded_address := address.ipv4_mapped or address.sixtofour:
            return is_public_address(embedded_address)
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast


def is_host_allowed(rules: tuple[str, ...], host: str, port: int, addresses: list[IpAddress]) -> bool:
    """Return whether a glob in `rules` matches the host, or every address is public or in a network in `rules`."""
    allowed_networks = []
    for rule in rules:
        try:
            allowed_networks.append(ipaddress.ip_network(rule, strict=False))
        except ValueError:
            if fnmatchcase(host, rule.lower()) or fnmatchcase(f"{host}:{port}", rule.lower()):
                return True
    return bool(addresses) and all(
        is_public_address(address) or any(address in network for network in allowed_networks) for address in addresses
    )

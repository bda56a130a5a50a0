"""Selects the proxy for a URL. HTTP libraries read only `os.environ`, which does not include dsh's `.env` files."""

import contextlib
import ipaddress
from urllib.parse import SplitResult, urlsplit

from dsh_cli.config.environment import LayeredEnvironment
from dsh_cli.core.errors import UsageError

_CANONICAL_SCHEMES = {"http": "http", "https": "https", "socks": "socks5", "socks5": "socks5", "socks5h": "socks5h"}


def resolve_proxy_url(url: str, environment: LayeredEnvironment) -> str | None:
    """Return the proxy URL for requests to `url`, or None for a direct connection."""

    def get_variable(name: str) -> str:
        return environment.get(name, name.upper()) or ""

    target = urlsplit(url)
    variable_name = next((name for name in (f"{target.scheme}_proxy", "all_proxy") if get_variable(name)), None)
    if variable_name is None:
        return None
    no_proxy_rules = get_variable("no_proxy").lower().replace(",", " ").split()
    if any(_matches_no_proxy_rule(rule, target) for rule in no_proxy_rules):
        return None
    scheme, _, address = get_variable(variable_name).rpartition("://")
    canonical_scheme = _CANONICAL_SCHEMES.get(scheme.lower() or "http")
    with contextlib.suppress(ValueError):
        proxy = urlsplit(f"//{address}")
        if canonical_scheme and proxy.hostname and proxy.port != 0:
            return f"{canonical_scheme}://{address}"
    raise UsageError(
        f"{variable_name.upper()} is not a valid proxy URL. Use the form http://host:port or socks5://host:port."
    )


def _matches_no_proxy_rule(rule: str, target: SplitResult) -> bool:
    """Return whether `target` matches `rule`: an IP network, a domain with an optional port, or `*`."""
    host = target.hostname or ""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule.strip("[]"), strict=False)
    except ValueError:
        suffix = "." + rule.lstrip("*.")
        return rule == "*" or f".{host}".endswith(suffix) or f".{target.netloc.lower()}".endswith(suffix)

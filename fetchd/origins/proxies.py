"""Which proxy the environment names for a host.

aiohttp's own `trust_env` would also send netrc's passwords to every hop.
"""

import contextlib
import ipaddress
import urllib.request
from urllib.parse import urlsplit

from fetchd.errors import UsageError


def proxy_for(site: str) -> str | None:
    parts, proxies = urlsplit(site), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    if _is_in_a_network(parts.hostname or "", proxies.get("no", "")):
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise UsageError(f"The proxy for {site} is not an HTTP proxy, so it cannot be used.")
    return proxy


def _is_in_a_network(host: str, no_proxy: str) -> bool:
    """Clusters put ranges such as 10.0.0.0/8 in NO_PROXY. curl reads them, and urllib does not."""
    for each in no_proxy.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(each.strip(), strict=False):
                return True
    return False

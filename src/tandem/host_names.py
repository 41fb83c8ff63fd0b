"""Reads the `Host` header, by which a server on loopback notices DNS rebinding.

A web page can point its own DNS name at 127.0.0.1. The browser then lets the page read replies, but sends that name.
"""

import ipaddress

_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
"""Names for this machine that nobody can register. Containers reach their host by the last two."""


def host_name(authority: str) -> str:
    """Return `name:port` or `[address]:port` without the port, in lower case."""
    name, colon, port = authority.lower().rpartition(":")
    return (name if colon and port.isdecimal() else authority.lower()).removesuffix(".")


def cannot_be_rebound(name: str) -> bool:
    """Tell whether `name` is a name for this machine, or an IP address, which involves no DNS."""
    if name in _LOCAL_NAMES or name.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True

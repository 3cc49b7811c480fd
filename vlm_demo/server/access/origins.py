"""Keeps other websites from using a visitor's browser to reach this server."""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.requests import Request

_FORWARDING = ("x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip", "forwarded")


def is_cross_site(request: Request) -> bool:
    """Whether another origin's page made the request. Programs send neither header."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):  # sent only to https and to this machine
        return site not in ("same-origin", "none")
    if "origin" not in headers:
        return False
    name, port = _name_and_port(headers["origin"].partition("://")[2])
    hosts = (headers.get("host", ""), headers.get("x-forwarded-host", "").split(",")[0].strip())
    # Proxies often leave the port out.
    return not name or not any(_name_and_port(h) in ((name, port), (name, None)) for h in hosts)


def is_navigation(request: Request) -> bool:
    """A link or a frame, whose content the other site cannot read."""
    return request.method == "GET" and request.headers.get("sec-fetch-mode") == "navigate"


def is_rebound(request: Request, own_name: str, own_port: int) -> bool:
    """Whether a loopback server was reached under a name that a stranger may have pointed at it.

    Such a page can forge a proxy's headers, but not the port in Host, which is then our own.
    """
    name, port = _name_and_port(request.headers.get("host", "localhost"))
    known = ("localhost", "host.docker.internal", own_name.lower(), socket.gethostname().lower())
    if name in known or name.endswith(".localhost") or _is_address(name):
        return False
    proxied = request.scope.get("root_path") or any(h in request.headers for h in _FORWARDING)
    return not proxied or (port or 80) == own_port


def _name_and_port(authority: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//{authority}")
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True

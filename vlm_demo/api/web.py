"""Fetches a picture or video for a client, from public addresses only and through no proxy."""

import http.client
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from urllib.parse import quote, urljoin, urlsplit

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import cause_of
from vlm_demo.tasks.streams import Action

TOTAL_S = 30.0  # for all the URLs of one request
_CONNECT_S = 5.0  # for each address, so that a dead one leaves time for the next
_MOST_REDIRECTS = 5
_LONGEST_URL = 8000
_CHUNK_BYTES = 1 << 16
_HEADERS = {"User-Agent": "vlm-demo", "Accept": "*/*", "Connection": "close"}
_PORTS = {"http": 80, "https": 443}
_GLOBAL_IPV6 = ipaddress.ip_network("2000::/3")
# Python's own list of what is not global differs between its releases.
_SPECIAL = [
    ipaddress.ip_network(block)
    for block in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")
]


def is_public(address: str) -> bool:
    """IPv6 forms that carry an IPv4 address (mapped, NAT64, 6to4, Teredo) never are."""
    ip = ipaddress.ip_address(address)
    if ip.version == 6 and ip not in _GLOBAL_IPV6:
        return False
    return ip.is_global and not ip.is_multicast and not any(ip in block for block in _SPECIAL)


def resolve(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def connect(address: str, port: int, timeout_s: float) -> socket.socket:
    return socket.create_connection((address, port), timeout_s)


class WebFetcher:
    """For one request. Its clock starts with the first URL."""

    def __init__(self, limits: Limits, action: Action) -> None:
        self._limits = limits
        self._action = action
        self._deadline: float | None = None

    def read(self, name: str, url: str) -> Iterator[bytes]:
        self._deadline = self._deadline or time.monotonic() + TOTAL_S
        try:
            yield from self._follow(url)
        except (_Refused, OSError, ValueError, http.client.HTTPException) as error:
            late = f"it is over the limit of {TOTAL_S:g} s for a request's web URLs"
            cause = _explain(error) if self._left_s() > 0 else late
            raise InputError(f"{name} could not be fetched: {cause}.") from None

    def _follow(self, url: str) -> Iterator[bytes]:
        for _ in range(_MOST_REDIRECTS + 1):
            with self._get(url) as response:
                location = response.getheader("Location")
                if response.status in (301, 302, 303, 307, 308) and location:
                    url = urljoin(url, location)
                    continue
                if response.status != 200:
                    raise _Refused(f"its server answered with status {response.status}")
                yield from self._body(response)
                return
        raise _Refused(f"it redirects more than {_MOST_REDIRECTS} times")

    def _body(self, response: http.client.HTTPResponse) -> Iterator[bytes]:
        if response.getheader("Content-Encoding", "identity").lower() != "identity":
            raise _Refused("its server compressed it unasked")
        size = 0
        while size + (response.length or 0) <= self._limits.file_bytes:
            chunk = response.read1(_CHUNK_BYTES)
            if not chunk:
                # A connection that was cut from our side looks like the body's end.
                if response.length or self._left_s() <= 0 or self._action.cancelled:
                    raise _Refused("it stopped before the end")
                return
            size += len(chunk)
            yield chunk
        raise _Refused(f"it is over the limit of {self._limits.file_mb:,g} MB a file")

    @contextmanager
    def _get(self, url: str) -> Iterator[http.client.HTTPResponse]:
        if len(url) > _LONGEST_URL:
            raise _Refused(f"its URL is over the limit of {_LONGEST_URL:,} characters")
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise _Refused("it does not lead to an http or https address")
        if parts.username is not None:
            raise _Refused("its URL holds a user name")
        host, port = parts.hostname.encode("idna").decode(), parts.port or _PORTS[parts.scheme]
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        with self._connect(host, port) as plain, self._cut_when_due(plain), ExitStack() as stack:
            plain.settimeout(TOTAL_S)
            connection = http.client.HTTPConnection(host, port)
            connection.default_port = _PORTS[parts.scheme]
            connection.auto_open = 0  # it must never look the name up for itself
            connection.sock = plain
            if parts.scheme == "https":
                secured = _tls().wrap_socket(plain, server_hostname=host)
                connection.sock = stack.enter_context(secured)
            connection.request("GET", quote(path, safe="%/:=&?~+!$,;'@()*[]"), headers=_HEADERS)
            yield stack.enter_context(connection.getresponse())

    def _connect(self, host: str, port: int) -> socket.socket:
        """To an address that was checked: a second look-up could give another."""
        addresses = self._look_up(host)
        # One sentence for both causes, or a client could learn which inside names exist.
        if not addresses or not all(map(is_public, addresses)):
            raise _Refused("its host is unknown or has an address that is not public")
        failure: OSError = TimeoutError()
        for address in addresses:
            if self._left_s() > 0 and not self._action.cancelled:
                try:
                    return connect(address, port, min(_CONNECT_S, self._left_s()))
                except OSError as error:
                    failure = error
        raise failure

    def _look_up(self, host: str) -> list[str]:
        """On a thread, since the system's resolver takes no time limit."""
        with suppress(ValueError):
            return [str(ipaddress.ip_address(host))]
        found: Future[list[str]] = Future()

        def look() -> None:
            try:
                found.set_result(resolve(host))
            except (OSError, ValueError):
                found.set_result([])

        threading.Thread(target=look, name="vlm-demo-resolve", daemon=True).start()
        return found.result() if wait([found], max(0, self._left_s())).done else []

    @contextmanager
    def _cut_when_due(self, connected: socket.socket) -> Iterator[None]:
        """A socket's own timeout is for each read, which a server can dodge a byte at a time."""

        def cut() -> None:
            with suppress(OSError):
                twin.shutdown(socket.SHUT_RDWR)

        with connected.dup() as twin, self._action.part() as part:
            part.on_cancel(cut)
            timer = threading.Timer(max(0, self._left_s()), cut)
            timer.daemon = True
            timer.start()
            try:
                yield
            finally:
                timer.cancel()

    def _left_s(self) -> float:
        return (self._deadline or 0) - time.monotonic()


class _Refused(Exception):
    pass


def _explain(error: Exception) -> str:
    """Never in the other server's own words, which could be any service's greeting."""
    if isinstance(error, _Refused):
        return str(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its server's certificate is not trusted"
    if isinstance(error, OSError):
        return f"the connection failed ({cause_of(error)})"
    if isinstance(error, ValueError | http.client.InvalidURL):
        return "its URL is not valid"
    return "its server's answer is broken"


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()

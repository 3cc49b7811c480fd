"""The guard on web URLs. Names are looked up in a table, and every connection, whatever address
it asks for, is made to this test's own loopback server."""

import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from tests.support.api import api_server, image_part, png, refusal
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.api import web
from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.tasks.streams import Action

PUBLIC, PUBLIC_V6 = "100.1.2.3", "2a00::1"
NOT_PUBLIC = [
    *["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.7.7"],
    *["100.64.0.1", "192.0.0.8", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"],
    *["::1", "::", "fe80::1", "fd00::1", "fec0::1", "ff0e::1", "2001:db8::1"],
    *["::ffff:127.0.0.1", "::10.1.2.3", "64:ff9b::10.1.2.3", "2002:a01:203::1", "2001::1"],
]
ANSWERS = {
    "/a.png": b"200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(png()), png()),
    "/missing": b"404 Not Found\r\n\r\n",
    "/loop": b"302 Found\r\nLocation: /loop\r\n\r\n",
    "/declared": b"200 OK\r\nContent-Length: 100001\r\n\r\n",
    "/undeclared": b"200 OK\r\n\r\n" + bytes(100_001),
    "/short": b"200 OK\r\nContent-Length: 99\r\n\r\nabc",
    "/zipped": b"200 OK\r\nContent-Encoding: gzip\r\n\r\nabc",
    "/nonsense": b"secret greeting\r\n",
    "/slow-body": b"200 OK\r\n\r\n",
    "/slow-head": b"200 OK\r\nX-Slow: ",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hosts.append(self.headers["Host"])
        onward = b"302 Found\r\nLocation: %b\r\n\r\n" % unquote(self.path[4:]).encode()
        with suppress(OSError):
            self.wfile.write(b"HTTP/1.1 " + ANSWERS.get(self.path, onward))
            while self.path.startswith("/slow") and not self.server.closing.wait(0.02):
                self.wfile.write(b"x")


@contextmanager
def own_network(monkeypatch, tls=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.hosts, server.closing = [], threading.Event()
    names = {"public.test": [PUBLIC], "inside.test": ["10.1.2.3"]}
    net = SimpleNamespace(names=names, asked=[], connected=[], hosts=server.hosts)

    def resolve(host):
        net.asked.append(host)
        if host not in names:
            raise socket.gaierror
        return names[host]

    def connect(address, port, timeout_s):
        net.connected.append((address, port))
        return socket.create_connection(server.server_address, timeout_s)

    monkeypatch.setattr(web, "resolve", resolve)
    monkeypatch.setattr(web, "connect", connect)
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    with server:
        try:
            yield net
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture(autouse=True)
def net(monkeypatch):
    with own_network(monkeypatch) as net:
        yield net


def fetch(url, action=None):
    fetcher = web.WebFetcher(Limits(file_mb=0.1), action or Action())
    return b"".join(fetcher.read("Picture 1", url))


def test_web_urls_are_off_unless_turned_on(api, net, tmp_path, monkeypatch):
    part = image_part("http://public.test/a.png")
    assert "off on this server" in refusal(api.post(part))["message"]
    assert net.asked == net.connected == []
    with api_server(tmp_path, model=("m",), web_urls=True) as allowed:
        allowed.play(ScriptedBackend(), monkeypatch)
        allowed.create(part, "What?")
        refusal(allowed.post(image_part("http://inside.test/a.png")))
    assert [prompt_of(request) for request in allowed.backend.requests] == ["[user]<picture>What?"]


@pytest.mark.parametrize("address", [PUBLIC, PUBLIC_V6])
def test_it_connects_to_the_address_that_was_checked_and_to_no_proxy(net, monkeypatch, address):
    monkeypatch.setenv("http_proxy", "http://inside.test:3128")
    net.names["public.test"] = [address]
    assert fetch("http://Public.test:8080/a.png#top") == png()
    assert (net.asked, net.connected) == (["public.test"], [(address, 8080)])
    assert net.hosts == ["public.test:8080"]


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_other_addresses_are_refused_before_any_connection(net, address):
    net.names["mixed.test"] = [PUBLIC, address]
    for host in ("mixed.test", f"[{address}]" if ":" in address else address):
        with pytest.raises(InputError, match="not public"):
            fetch(f"http://{host}/a.png")
    assert net.connected == []


def test_each_redirect_is_checked(net):
    assert fetch("http://public.test/to?/a.png") == png()
    for target in ("http://inside.test/a.png", "//127.0.0.1/a.png", "file:///a.png"):
        net.connected.clear()
        with pytest.raises(InputError, match=r"not public|http or https"):
            fetch(f"http://public.test/to?{target}")
        assert net.connected == [(PUBLIC, 80)]


def test_a_name_that_turns_private_is_refused_the_second_time(net, monkeypatch):
    answers = iter([[PUBLIC], ["127.0.0.1"]])
    monkeypatch.setattr(web, "resolve", lambda host: next(answers))
    with pytest.raises(InputError, match="not public"):
        fetch("http://public.test/to?/a.png")
    assert net.connected == [(PUBLIC, 80)]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://public.test/missing", "status 404"),
        ("http://public.test/loop", "redirects more than 5"),
        ("http://public.test/declared", "limit of 0.1 MB"),
        ("http://public.test/undeclared", "limit of 0.1 MB"),
        ("http://public.test/short", "before the end"),
        ("http://public.test/zipped", "compressed"),
        ("http://public.test/nonsense", "answer is broken"),
        ("http://unknown.test/a.png", "unknown"),
        ("http://ann:key@public.test/a.png", "user name"),
        ("http://public.test:99999/", "not valid"),
        ("http://[", "not valid"),
    ],
)
def test_a_failure_names_its_cause(url, cause):
    with pytest.raises(InputError, match=f"Picture 1 could not be fetched: .*{cause}"):
        fetch(url)


@pytest.mark.parametrize("path", ["/slow-head", "/slow-body"])
def test_a_trickle_ends_at_the_time_limit(monkeypatch, path):
    monkeypatch.setattr(web, "TOTAL_S", 0.2)
    with pytest.raises(InputError, match=r"limit of 0\.2 s"):
        fetch(f"http://public.test{path}")


def test_a_hanging_look_up_ends_at_the_time_limit(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(web, "TOTAL_S", 0.05)
    monkeypatch.setattr(web, "resolve", lambda host: released.wait(20) and [])
    with pytest.raises(InputError, match=r"limit of 0\.05 s"):
        fetch("http://public.test/a.png")
    released.set()


def test_a_client_that_leaves_ends_the_download():
    action = Action()
    chunks = web.WebFetcher(Limits(), action).read("A", "http://public.test/slow-body")
    next(chunks)
    action.cancel()
    with pytest.raises(InputError, match="before the end"):
        list(chunks)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_checks_the_certificate_against_the_name(tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=public.test"
    )
    command += " -addext subjectAltName=DNS:public.test"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with own_network(monkeypatch, tls) as net:
        with pytest.raises(InputError, match="not trusted"):
            fetch("https://public.test/a.png")
        monkeypatch.setattr(
            web, "_tls", lambda: ssl.create_default_context(cafile=tmp_path / "cert")
        )
        assert fetch("https://public.test/a.png") == png()
        assert (net.connected[-1], net.hosts) == ((PUBLIC, 443), ["public.test"])
        net.names["other.test"] = [PUBLIC]
        with pytest.raises(InputError, match="not trusted"):
            fetch("https://other.test/a.png")

"""A reverse proxy on loopback that shows a server under a path."""

import http.client
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_OWN_HEADERS = ("connection", "transfer-encoding", "date", "server")


class _Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def reverse_proxy(port, prefix, keep_prefix=False):
    """Yields its address. Anything outside `prefix` is not found."""

    class Relay(_Quiet):
        def relay(self):
            if not self.path.startswith(f"{prefix}/"):
                self.send_error(404)
                return
            path = self.path if keep_prefix else self.path.removeprefix(prefix)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {
                **self.headers,
                "Host": f"127.0.0.1:{port}",
                "X-Forwarded-Host": self.headers["Host"],
                "X-Forwarded-Proto": "http",
            }
            upstream = http.client.HTTPConnection("127.0.0.1", port)
            with suppress(OSError, http.client.HTTPException):
                upstream.request(self.command, path, body or None, headers)
                answer = upstream.getresponse()
                self.send_response(answer.status)
                for name, value in answer.getheaders():
                    if name.lower() not in _OWN_HEADERS:
                        self.send_header(name, value)
                self.end_headers()
                while chunk := answer.read1():
                    self.wfile.write(chunk)
            upstream.close()

        do_GET = do_POST = relay

    with _running(Relay) as own_port:
        yield f"http://127.0.0.1:{own_port}"


@contextmanager
def other_website(html):
    """Yields the address of one page, on a host name that is another site to a browser."""

    class Page(_Quiet):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

    with _running(Page) as port:
        yield f"http://localhost:{port}"


@contextmanager
def _running(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()

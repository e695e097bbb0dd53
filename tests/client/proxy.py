"""A proxy in front of a test's own service, which spoils the answers that it is told to."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Proxy(ThreadingHTTPServer):
    """`faults` holds (part of "METHOD path", function). Each function spoils one answer, given as its raw bytes."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.url = target, f"http://127.0.0.1:{self.server_port}"
        self.faults, self.seen = [], []


@contextmanager
def proxy_to(target):
    with Proxy(target) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        proxy, line = self.server, f"{self.command} {self.path}"
        proxy.seen.append((line, self.headers))
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = dict(self.headers.items())
        answer = httpx.request(
            self.command, proxy.target + self.path, content=body, headers=headers, timeout=300, trust_env=False
        )
        head = f"HTTP/1.1 {answer.status_code} X\r\nContent-Length: {len(answer.content)}\r\nConnection: close\r\n\r\n"
        raw = head.encode() + answer.content
        if proxy.faults and proxy.faults[0][0] in line:
            raw = proxy.faults.pop(0)[1](raw)
        self.wfile.write(raw)

    do_GET = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
